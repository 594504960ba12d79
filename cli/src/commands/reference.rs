//! Keeps `docs/cli.md`, and the examples in the help, true to the command line.

use clap::{Command, CommandFactory, Parser};

use super::Cli;

const INTRODUCTION: &str = "\
# CLI reference

<!-- Generated from the code: UPDATE_DOCS=1 cargo test --workspace --bins reference -->

A command's result goes to stdout. Progress, questions and errors go to stderr. With `--json`, stdout
holds one JSON document: the result or, if there is none, `{\"error\": {\"reason\", \"message\", \"hint\"}}`.
With no terminal to ask on, a change that needs a confirmation fails unless you pass `--yes`.
Colour is used on a terminal only, and `NO_COLOR` turns it off.
";

#[test]
fn the_page_is_current() {
    let mut page = INTRODUCTION.to_owned();
    for (path, command) in commands() {
        let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
        let about = about.split("\n\n").map(|text| format!("{}.\n\n", text.trim_end_matches('.')));
        let template = "{usage-heading} {usage}\n\n{all-args}{after-help}";
        let command = command.bin_name(&path).help_template(template).term_width(100);
        let help =
            command.disable_help_flag(true).disable_help_subcommand(true).render_help().to_string();
        let help = help.replace("\n\n\n\n", "\n\n");
        page += &format!(
            "\n## {path}\n\n{}```text\n{}\n```\n",
            about.collect::<String>(),
            help.trim_end()
        );
    }
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cli.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(file, &page).unwrap();
    }
    let is_current = std::fs::read_to_string(file).unwrap() == page;
    assert!(is_current, "docs/cli.md is stale: run this test with UPDATE_DOCS=1");
}

#[test]
fn every_command_has_examples_that_parse() {
    Cli::command().debug_assert();
    for (path, command) in commands() {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let lines = help.lines().filter(|line| line.starts_with("  "));
        let examples: Vec<_> =
            lines.filter_map(|line| Some(&line[line.find("keywell ")?..])).collect();
        assert!(examples.iter().any(|example| example.starts_with(&path)), "{path} has no example");
        for example in examples {
            assert!(example.len() <= 98, "the help would wrap this: {example}");
            let words = shlex::split(example.trim_end_matches(')')).unwrap().into_iter();
            let words = words.take_while(|word| !["<", ">", "|"].contains(&word.as_str()));
            if let Err(error) = Cli::try_parse_from(words) {
                panic!("{example}\n{error}");
            }
        }
    }
}

/// Each command, after the words that lead to it.
fn commands() -> Vec<(String, Command)> {
    let (mut all, mut unvisited) = (Vec::new(), vec![("keywell".to_owned(), Cli::command())]);
    while let Some((path, command)) = unvisited.pop() {
        let children: Vec<_> = command.get_subcommands().cloned().collect();
        unvisited.extend(
            children.into_iter().rev().map(|child| (format!("{path} {}", child.get_name()), child)),
        );
        all.push((path, command));
    }
    all
}
