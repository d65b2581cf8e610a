//! Comparing a struct of parameters with the shader's own, which needs no device.

use std::fmt::Debug;

use bytemuck::Pod;
use wgpu::naga::{self, AddressSpace, Handle, Module, Scalar, Type, TypeInner};

use crate::features::Features;
use crate::kernels::Kernel;

/// Requires that `P` has the names, types, offsets and size of the kernel's `var<immediate>` struct.
///
/// A `P` whose words are 0, 1, 2 and so on is printed with `Debug`, which shows each field's name, its type and where
/// it lies. The shader's struct, as naga lays it out, must print the same.
#[track_caller]
pub(crate) fn assert_shader_takes<P: Pod + Debug>(kernel: Kernel) {
    let module = naga::front::wgsl::parse_str(&kernel.source(Features::default())).unwrap();
    let (_, params) =
        module.global_variables.iter().find(|(_, global)| global.space == AddressSpace::Immediate).unwrap();
    assert_eq!(size_of::<P>(), module.types[params.ty].inner.size(module.to_ctx()) as usize, "{kernel:?}");

    let words: Vec<u32> = (0..size_of::<P>() as u32 / 4).collect();
    let ours = format!("{:?}", bytemuck::pod_read_unaligned::<P>(bytemuck::cast_slice(&words)));
    let theirs = print(&module, params.ty, 0);
    // Every shader calls its struct `Params`.
    let without_name = |printed: &str| printed.split_once(' ').unwrap().1.to_owned();
    assert_eq!(without_name(&ours), without_name(&theirs), "{kernel:?}");
}

/// Prints, as `Debug` would, a shader's value at a byte offset in memory whose words are 0, 1, 2 and so on.
fn print(module: &Module, handle: Handle<Type>, offset: u32) -> String {
    let Type { name, inner } = &module.types[handle];
    match inner {
        TypeInner::Scalar(Scalar::U32) => format!("{:?}", offset / 4),
        TypeInner::Scalar(Scalar::F32) => format!("{:?}", f32::from_bits(offset / 4)),
        TypeInner::Struct { members, .. } => {
            let mut fields = Vec::new();
            for member in members {
                let value = print(module, member.ty, offset + member.offset);
                fields.push(format!("{}: {value}", member.name.as_ref().unwrap()));
            }
            format!("{} {{ {} }}", name.as_ref().unwrap(), fields.join(", "))
        }
        other => panic!("expected a u32, an f32 or a struct among the parameters, got {other:?}"),
    }
}
