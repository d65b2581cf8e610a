// For a norm that has nothing to prepare.
fn run(id: vec3<u32>, thread: u32) {
    normalise_span(id, thread);
}
