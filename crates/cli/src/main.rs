//! The `hotseat` program.

fn main() -> std::process::ExitCode {
    hotseat::App::default().run()
}
