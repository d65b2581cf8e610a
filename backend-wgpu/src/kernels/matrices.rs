//! What the kernels on cooperative matrices start with.

#[cfg(test)]
pub(super) mod tests;

use crate::features::{Loading, Matrices};

/// The matrices' types and functions, and an entry point that calls `run(workgroup, thread, subgroup)` in a workgroup
/// of at least `workers` subgroups. The kernel says how much workgroup memory it needs in `HALVES` and `FLOATS`.
pub(super) fn prelude(matrices: Matrices, workers: u32) -> String {
    let side = matrices.side;
    let threads = matrices.threads(workers);
    let sizes = format!("const SIDE = {side}u; const WORKERS = {workers}u; const THREADS = {threads}u;");
    let memory = match matrices.loading {
        Loading::Vectors => shaders!("matrices/in_vectors"),
        Loading::Scalars => shaders!("matrices/in_scalars"),
        #[cfg(test)]
        Loading::Emulated { subgroup } => {
            let emulation = shaders!("matrices/in_scalars", "matrices/emulated", "matrices/zeros");
            return format!("enable f16;\n{sizes} const SUBGROUP = {subgroup}u;\n{emulation}");
        }
    };
    let tile = format!("coop_mat{side}x{side}");
    let types = format!("alias Left = {tile}<f16, A>; alias Right = {tile}<f16, B>; alias Sums = {tile}<f32, C>;");
    let functions = shaders!("matrices/cooperative", "matrices/zeros");
    let main = match matrices.fixed_subgroup() {
        Some(subgroup) => format!("const SUBGROUP = {subgroup}u;\n{}", shaders!("matrices/main_fixed")),
        None => shaders!("matrices/main_varying").into(),
    };
    format!("enable f16;\nenable wgpu_cooperative_matrix;\n{sizes}\n{types}\n{memory}{functions}{main}")
}
