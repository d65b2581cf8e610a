//! The `hotseat` program.

fn main() -> std::process::ExitCode {
    #[cfg(target_os = "linux")]
    quieten_mesa();
    hotseat::App::default().run()
}

/// Mesa asks a compositor which GPU it prefers, and on a machine that has none prints errors that look like ours.
#[cfg(target_os = "linux")]
#[expect(unsafe_code)]
fn quieten_mesa() {
    if ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"].iter().all(|name| std::env::var_os(name).is_none()) {
        // SAFETY: no other thread has been started.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}
