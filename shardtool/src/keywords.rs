//! Lets callers in other languages use the command's flags as keyword arguments, in both calls and advice.

use clap::{Args, FromArgMatches};
use loader_base::{Error, Result, ensure, error};

pub use crate::commands::pack::Pack;

/// A keyword and its values. A switch has none, and a flag that may be repeated has any number.
pub type Keyword = (String, Vec<String>);

fn pack_command() -> clap::Command {
    Pack::augment_args(clap::Command::new("pack").no_binary_name(true))
}

fn find<'a>(command: &'a clap::Command, flag: &str) -> Option<&'a clap::Arg> {
    let is_named = |it: &&clap::Arg| {
        it.get_long() == Some(flag) || it.get_all_aliases().is_some_and(|it| it.contains(&flag))
    };
    command.get_arguments().find(is_named)
}

/// Parses the arguments of `pack` with the command's own parser.
pub fn pack(source: &str, destination: &str, keywords: &[Keyword]) -> Result<Pack> {
    let (command, mut words) = (pack_command(), Vec::new());
    for (name, values) in keywords {
        let flag = name.replace('_', "-");
        ensure!(
            find(&command, &flag).is_some(),
            Usage,
            "there is no {name}=, since `shardtool pack` has no `--{flag}`"
        );
        words.extend(values.is_empty().then(|| format!("--{flag}")));
        words.extend(values.iter().map(|value| format!("--{flag}={value}")));
    }
    words.extend(["--", source, destination].map(String::from));
    command.try_get_matches_from(words).and_then(|matches| Pack::from_arg_matches(&matches)).map_err(
        |refusal| {
            let text = refusal.render().to_string();
            let reason = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            error!(Usage, "{}", reason.split_whitespace().collect::<Vec<_>>().join(" "))
        },
    )
}

/// Returns an error whose advice names keywords, such as `overwrite=True`, in place of flags.
///
/// A whole command in backticks is meant for the shell, and text in double quotes is the user's, so both are kept.
pub fn with_keywords(error: Error) -> Error {
    let command = pack_command();
    error.reworded(|mut rest| {
        let mut reworded = String::new();
        while let Some(start) = rest.find(['`', '"', '-']) {
            reworded.push_str(&rest[..start]);
            rest = &rest[start..];
            let end = match rest.as_bytes()[0] {
                b'-' => rest.find(|it: char| it != '-' && !it.is_ascii_lowercase()).unwrap_or(rest.len()),
                quote => rest[1..].find(char::from(quote)).map_or(1, |length| length + 2),
            };
            let flag = rest[..end].strip_prefix("--").filter(|_| reworded.ends_with([' ', '\'']));
            match flag.and_then(|flag| Some((flag.replace('-', "_"), find(&command, flag)?))) {
                Some((name, flag)) if flag.get_action().takes_values() => reworded += &format!("{name}="),
                Some((name, _)) => reworded += &format!("{name}=True"),
                None => reworded += &rest[..end],
            }
            rest = &rest[end..];
        }
        reworded + rest
    })
}
