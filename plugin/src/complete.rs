//! Completions for `kubectl holdfast`. kubectl asks a program named [`PROGRAM`] for them, which is
//! a link to this one.

pub const PROGRAM: &str = "kubectl_complete-holdfast";
/// The last line tells kubectl whether the shell should offer file names too.
const FILES: &str = ":0";
const NO_FILES: &str = ":4";

/// What may stand in the place of the last word, one to a line.
pub fn offer(mut root: clap::Command, mut words: Vec<String>) -> String {
    root.build();
    let typed = words.pop().unwrap_or_default();
    let command = words.iter().find_map(|word| root.find_subcommand(word)).unwrap_or(&root);
    let is_last = |flag: &&clap::Arg| {
        let long = flag.get_long().map(|long| format!("--{long}"));
        long.into_iter()
            .chain(flag.get_short().map(|short| format!("-{short}")))
            .any(|name| words.last() == Some(&name))
    };
    let open =
        command.get_arguments().find(is_last).filter(|flag| flag.get_action().takes_values());
    let values = |argument: &clap::Arg| {
        argument.get_possible_values().into_iter().map(|value| value.get_name().into())
    };
    let choices: Vec<String> = match open {
        Some(flag) => values(flag).collect(),
        None if typed.starts_with('-') => command
            .get_arguments()
            .filter_map(|flag| Some(format!("--{}", flag.get_long()?)))
            .collect(),
        None => {
            let commands = command.get_subcommands().map(|command| command.get_name().into());
            commands.chain(command.get_positionals().flat_map(values)).collect()
        }
    };
    let is_path = open.is_some_and(|flag| flag.get_value_hint() == clap::ValueHint::AnyPath);
    let lines = choices.iter().map(String::as_str).filter(|choice| choice.starts_with(&typed));
    lines.chain([if is_path { FILES } else { NO_FILES }]).map(|line| format!("{line}\n")).collect()
}
