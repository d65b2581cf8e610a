//! The weight types' fixed tables. All codebooks share one small buffer, which every product binds.

use hotseat_backend_api::codebook::{Codebook, IQ4_LEVELS, MXFP4_LEVELS};
use hotseat_backend_api::{DType, Result};

use crate::gpu::Storage;
use crate::recorder::Recorder;

fn words(dtypes: impl Iterator<Item = &'static DType>) -> Vec<u32> {
    dtypes.filter_map(|&dtype| Codebook::of(dtype)).flat_map(|codebook| codebook.words()).collect()
}

pub(crate) fn upload(recorder: &mut Recorder) -> Result<Storage> {
    let words = words(DType::ALL.iter());
    let storage = recorder.gpu.storage(size_of_val(&*words), "use another device")?;
    recorder.write(&storage, 0, bytemuck::cast_slice(&words))?;
    Ok(storage)
}

/// What a type's unpacking routine knows of its table: `LEVELS`, `CODEBOOK` or nothing.
pub(crate) fn constants(dtype: DType) -> String {
    let levels = |levels: [i8; 16]| {
        let words: [u32; 4] = bytemuck::cast(levels);
        format!("const LEVELS = vec4<u32>({});\n", words.map(|word| format!("{word}u")).join(", "))
    };
    match dtype {
        DType::IQ4_NL | DType::IQ4_XS => levels(IQ4_LEVELS),
        DType::MXFP4 | DType::NVFP4 => levels(MXFP4_LEVELS),
        _ if Codebook::of(dtype).is_some() => {
            format!("const CODEBOOK = {}u;\n", words(DType::ALL.iter().take_while(|&&other| other != dtype)).len())
        }
        _ => String::new(),
    }
}
