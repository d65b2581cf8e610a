//! `hotseat devices`.

use anyhow::Result;
use hotseat_backend_api::DeviceInfo;
use serde_json::json;

use crate::App;
use crate::console::note;
use crate::table::{self, Format};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The form of the list
    #[arg(short, long, ignore_case = true, default_value = "md")]
    output: Format,
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    let row = |device: &DeviceInfo| {
        let [memory, free] = [device.memory, device.free_memory].map(|bytes| bytes.map(|bytes| bytes >> 20));
        table::row(
            json!({"id": device.id, "name": device.name, "kind": device.kind.name(), "memory_mib": memory, "free_mib": free}),
        )
    };
    app.plugins.troubles().for_each(|trouble| note!("warning: {trouble}"));
    table::print(args.output, &app.plugins.devices(), row, row)
}
