//! The options and notices of `hotseat_checkpoint`, as a program that uses the library sees them.

use hotseat_checkpoint::{Checkpoint, HubOptions, Need, Progress, locate_with};

use super::*;

/// The library reads the hub's address from the environment, which a test cannot change under its neighbours. So the
/// test called `name` starts the `site`, and then runs again in a process of its own, where it makes its `calls`.
fn in_own_process(name: &str, site: impl FnOnce() -> Site, calls: impl FnOnce()) {
    const MARK: &str = "HOTSEAT_TEST_IN_OWN_PROCESS";
    if std::env::var_os(MARK).is_some() {
        return calls();
    }
    let site = site();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("hub::library::{name}")]).env(MARK, "1").current_dir(site.bench.folder.path());
    for (variable, value) in site.bench.command("").get_envs() {
        match value {
            Some(value) => command.env(variable, value),
            None => command.env_remove(variable),
        };
    }
    let report = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

fn locate(name: &str, options: &HubOptions) -> Result<PathBuf, String> {
    locate_with(name, Need::Everything, options, &Progress::default()).map_err(|error| error.to_string())
}

#[test]
fn options_name_a_file_and_a_token_and_forbid_the_network() {
    let shards = ["big/m-00001-of-00002.gguf", "big/m-00002-of-00002.gguf"];
    let site = || Site::with_ggufs(&["special.gguf", "m-Q4_K_M.gguf", shards[0], shards[1]]);
    in_own_process("options_name_a_file_and_a_token_and_forbid_the_network", site, || {
        let mut options = HubOptions::default();
        assert!(locate("owner/private", &options).unwrap_err().contains("give a token"));
        options.token = Some(TOKEN.into());
        assert!(locate("owner/private", &options).unwrap().ends_with("m-Q4_K_M.gguf"));

        options.file = Some("special.gguf".into());
        let outline = Checkpoint::outline_with("owner/private", &options, &Progress::default()).unwrap();
        assert_eq!(outline.config().unwrap().layers, LAYERS);
        options.offline = true;
        assert!(locate("owner/private", &options).unwrap_err().contains("without --offline"));
        options.offline = false;
        let path = locate("owner/private", &options).unwrap();
        assert!(std::fs::read(path).unwrap() == std::fs::read("tiny.gguf").unwrap());

        options.file = Some(shards[1].into());
        let first = locate("owner/private", &options).unwrap();
        assert_eq!(std::fs::read_to_string(&first).unwrap(), shards[0]);
        assert_eq!(std::fs::read_to_string(first.with_file_name("m-00002-of-00002.gguf")).unwrap(), shards[1]);

        options.file = Some("absent.gguf".into());
        assert!(locate("owner/private", &options).unwrap_err().contains("m-Q4_K_M.gguf, special.gguf"));
    });
}

#[test]
fn a_wait_a_new_name_and_a_choice_are_announced() {
    let site = || {
        let site = Site::with_ggufs(&["m-MXFP4.gguf", "eagle3-m-Q8_0.gguf"]);
        site.hub().faults.once = vec![("/tree/", Reply::rate_limited(1))];
        site
    };
    in_own_process("a_wait_a_new_name_and_a_choice_are_announced", site, || {
        let (sender, notices) = std::sync::mpsc::channel();
        let progress = Progress::default().with_notices(move |line| sender.send(line.to_owned()).unwrap());
        locate_with("owner/old", Need::Everything, &HubOptions::default(), &progress).unwrap();
        let hub = std::env::var("HF_ENDPOINT").unwrap();
        assert_eq!(
            notices.try_iter().collect::<Vec<_>>(),
            [
                &format!("the hub at {hub} has a rate limit, which was reached (429); waiting 2 s to try again"),
                "owner/old is now named owner/open on the hub",
                "using m-MXFP4.gguf of owner/old; name another GGUF file as owner/old:QUANT",
            ]
        );
    });
}
