//! What clap cannot read by itself: llama.cpp's short options of several letters, and sweeps.

use std::ffi::OsString;
use std::path::Path;

const SHORT_OPTIONS: [(&str, &str); 13] = [
    ("-cmoe", "cpu-moe"),
    ("-ctk", "cache-type-k"),
    ("-ctv", "cache-type-v"),
    ("-dev", "device"),
    ("-fa", "flash-attn"),
    ("-hf", "model"),
    ("-ncmoe", "n-cpu-moe"),
    ("-ngl", "n-gpu-layers"),
    ("-np", "parallel"),
    ("-ot", "override-tensor"),
    ("-sys", "system-prompt"),
    ("-ts", "tensor-split"),
    ("-ub", "ubatch-size"),
];

/// The options that differ within a sweep, by name, with one point's values.
pub(crate) type Varied = Vec<(String, String)>;

#[derive(Clone)]
enum Word {
    /// An option and its value, by its long name. It is `swept` if a comma list in it is to be taken apart.
    Valued {
        name: String,
        value: OsString,
        swept: bool,
    },
    Other(OsString),
}

#[derive(Clone)]
pub(super) struct Words(Vec<Word>);

impl Words {
    pub(super) fn new(grammar: &clap::Command, arguments: impl IntoIterator<Item = OsString>) -> Self {
        let mut arguments = arguments.into_iter().peekable();
        let mut words = Vec::from_iter(arguments.next().map(Word::Other));
        let command = arguments.peek().and_then(|name| grammar.find_subcommand(name)).unwrap_or(grammar);
        while let Some(argument) = arguments.next() {
            let text = argument.to_str().unwrap_or_default();
            let (spelling, attached) =
                text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.into())));
            let Some((option, name)) = find_option(command, spelling) else {
                words.push(Word::Other(argument));
                continue;
            };
            let values = option.get_num_args().unwrap_or_default();
            let follows = |next: &OsString| {
                values.min_values() > 0 || values.takes_values() && !next.as_encoded_bytes().starts_with(b"-")
            };
            words.push(match attached.or_else(|| arguments.next_if(follows)) {
                Some(value) => Word::Valued { name: name.into(), value, swept: option.get_value_delimiter().is_none() },
                None => Word::Other(format!("--{name}").into()),
            });
        }
        Self(words)
    }

    pub(super) fn command(&self) -> Option<&str> {
        if let Word::Other(name) = self.0.get(1)? { name.to_str() } else { None }
    }

    pub(super) fn flatten(self) -> impl Iterator<Item = OsString> {
        self.0.into_iter().map(|word| match word {
            Word::Valued { name, value, .. } => [format!("--{name}=").into(), value].into_iter().collect(),
            Word::Other(word) => word,
        })
    }

    /// Every combination of the comma lists, the last list varying fastest, each with the values that it took.
    pub(super) fn sweep(&self) -> Result<Vec<(Varied, Self)>, clap::Error> {
        const MOST_POINTS: usize = 10_000;
        let mut points = vec![(Vec::new(), Self(Vec::new()))];
        for (at, word) in self.0.iter().enumerate() {
            let mut choices = vec![(None, word.clone())];
            if let Word::Valued { name, value, swept } = word {
                if self.0[at + 1..]
                    .iter()
                    .any(|later| matches!(later, Word::Valued { name: again, .. } if again == name))
                {
                    continue;
                }
                if let Some(list) =
                    value.to_str().filter(|list| *swept && list.contains(',') && !Path::new(list).exists())
                {
                    let choice = |value: &str| {
                        let word = Word::Valued { name: name.clone(), value: value.into(), swept: false };
                        (Some((name.replace('-', "_"), value.to_owned())), word)
                    };
                    choices = list.split(',').map(choice).collect();
                }
            }
            if points.len() * choices.len() > MOST_POINTS {
                let problem = format!("the comma lists make more than {MOST_POINTS} combinations\n");
                return Err(clap::Error::raw(clap::error::ErrorKind::TooManyValues, problem));
            }
            let extend = |(varied, Self(words)): &(Vec<_>, Self), (label, word): (Option<_>, Word)| {
                (varied.iter().cloned().chain(label).collect(), Self(words.iter().cloned().chain([word]).collect()))
            };
            points = points
                .iter()
                .flat_map(|point| choices.iter().cloned().map(move |choice| extend(point, choice)))
                .collect();
        }
        Ok(points)
    }
}

pub(super) fn find_option<'a>(command: &'a clap::Command, spelling: &str) -> Option<(&'a clap::Arg, &'a str)> {
    let long = SHORT_OPTIONS
        .iter()
        .find(|(short, _)| *short == spelling)
        .map(|(_, long)| *long)
        .or(spelling.strip_prefix("--"));
    let option = command.get_arguments().find(|option| match long {
        Some(long) => {
            option.get_long() == Some(long) || option.get_all_aliases().is_some_and(|aliases| aliases.contains(&long))
        }
        None => option.get_short().is_some_and(|short| spelling == format!("-{short}")),
    })?;
    // `-h` and `--help` say different amounts.
    Some((option, option.get_long().filter(|&long| long != "help")?))
}
