//! Imports point down the layers, never up or sideways. So no cycle can form between them.
#![cfg(test)]

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::path::Path;
use std::vec::IntoIter;

/// A folder, and its members from the top down. `.` is the files directly in it, and `*` any
/// folder that is not listed. Members of one row may not name each other.
const LAYERS: [(&str, &str); 5] = [
    ("cli/src/", "commands > ui node selftest > audit client cluster doctor snippet > base > ."),
    ("shared/src/", "lambda > stage mint preflight > party > io > ."),
    ("shared/src/stage/", "* > ."),
    ("shared/src/party/", ". > * > contract"),
    ("shared/model/src/", "event > state > manifest > iam keys stack > base > ."),
];

/// Source text by module, which is written like `shared/src/io/http/`.
type Modules = BTreeMap<String, String>;

#[test]
fn imports_point_down() {
    let mut modules = Modules::new();
    for folder in ["cli/src", "shared/src", "shared/model/src"] {
        read(folder, &mut modules);
    }
    assert_eq!(violations(modules), [""; 0]);
}

#[test]
fn the_model_needs_no_runtime_and_no_sdk() {
    assert_eq!(io_crates(include_str!("../model/Cargo.toml")), [""; 0]);
    assert_eq!(io_crates("tokio = '1'\n[dependencies.aws-sdk-s3]"), ["tokio", "aws-sdk-s3"]);
}

#[test]
fn each_kind_of_violation_is_refused() {
    for (module, text) in [
        ("shared/src/io/http/", "use crate::{io::{a, b as c}, party::Kind};"),
        ("shared/src/mint/", "fn f() { super::stage::run() }"),
        ("shared/src/mint/", "use crate::party::{self}; type T = party::new::Settings;"),
        ("shared/src/stage/rotate/plan/", "use super::super::Publish;"),
        ("shared/src/party/old/plan/", "use crate::party::new::plan;"),
        ("shared/src/party/old/plan/", "use crate::party::Kind;"),
        ("shared/src/party/contract/plan/", "use super::super::new::*;"),
        // A cycle, with the sound `state` below.
        ("shared/model/src/keys/", "use crate::state::Keyring;"),
        ("shared/src/unlisted/", ""),
    ] {
        let sound = [
            ("shared/src/party/new/plan/", "use crate::party::contract::Party;"),
            ("shared/src/stage/publish/plan/", "use crate::{io, party::Kind, stage::Stage};"),
            ("shared/model/src/state/", "use crate::keys::KeySet;"),
        ];
        let modules = sound.into_iter().chain([(module, text)]);
        let found = violations(modules.map(|(name, text)| (name.into(), text.into())).collect());
        assert!(matches!(&found[..], [only] if only.starts_with(module)), "{text}: {found:?}");
    }
}

fn io_crates(manifest: &str) -> Vec<&str> {
    let words = code(manifest, "#").flat_map(|line| line.split([' ', '.', '=', '"', ']']));
    let is_io = |word: &str| word.starts_with("tokio") || word.starts_with("aws");
    // aws-lc-rs is cryptography.
    words.filter(|word| is_io(word) && !word.starts_with("aws-lc-")).collect()
}

fn violations(mut modules: Modules) -> Vec<String> {
    for (parent, text) in modules.clone() {
        for item in text.split("#[cfg(").skip(1).filter(|item| is_for_tests(item)) {
            let name = item.lines().nth(1).and_then(|line| line.split_once("mod "));
            let Some((_, name)) = name else { continue };
            let folder = format!("{parent}{}/", name.trim_end_matches(';'));
            modules.retain(|module, _| !module.starts_with(&folder));
        }
    }
    // The row of the member of `folder` that holds `path`, and that member's name.
    let place = |(folder, rows): (&str, &str), path: &str| {
        // In lowercase, since `stage::Publish` is a way into `stage::publish`.
        let name = path.strip_prefix(folder)?.split('/').next()?.to_lowercase();
        let row = |name: &str| rows.split('>').position(|row| row.split(' ').any(|it| it == name));
        let inner = format!("{folder}{name}/");
        let is_folder = modules.keys().any(|it| it.starts_with(&inner) && *it != inner);
        match (row(&name), row("*")) {
            (Some(row), _) if !name.is_empty() => Some((row, name)),
            (_, Some(row)) if is_folder => Some((row, name)),
            _ => Some((row(".")?, ".".to_owned())),
        }
    };
    let mut found = Vec::new();
    for (module, text) in &modules {
        let paths = paths(module, text);
        for layers @ (folder, rows) in LAYERS {
            // A folder's own `mod.rs` puts its members together.
            if module == folder {
                continue;
            }
            let Some(from) = place(layers, module) else { continue };
            if from.1 == "." && !rows.contains('*') {
                found.push(format!("{module} is not in LAYERS"));
            }
            for path in &paths {
                if place(layers, path).is_some_and(|to| to != from && to.0 <= from.0) {
                    found.push(format!("{module} names {path}, which is not below it"));
                }
            }
        }
        if module.starts_with("shared/src/stage/") || module.starts_with("shared/src/mint/") {
            let is_party = |path: &&String| matches!(place(LAYERS[3], path), Some((1, _)));
            found.extend(paths.iter().filter(is_party).map(|it| format!("{module} names {it}")));
        }
    }
    found
}

fn is_for_tests(condition: &str) -> bool {
    condition.starts_with("test)") || condition.starts_with("any(test")
}

/// Every path that the module's product code names, from the repository's root.
fn paths(module: &str, text: &str) -> Vec<String> {
    let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let text = code(product, "//").collect::<Vec<_>>().join(" ").replace("::", "∷");
    let spaced =
        |c: char| if c.is_alphanumeric() || c == '_' { c.into() } else { format!(" {c} ") };
    let text: String = text.chars().map(spaced).collect();
    let mut tokens = Vec::from_iter(text.split_whitespace()).into_iter().peekable();
    let mut found: Vec<String> = Vec::new();
    while let Some(head) = tokens.next() {
        if tokens.next_if_eq(&"∷").is_none() {
            continue;
        }
        let imported = found.iter().find(|path| path.ends_with(&format!("/{head}/")));
        let start = match head {
            "crate" | "keywell" => format!("{}src/", module.split("src/").next().unwrap()),
            "self" | "super" => step(module, head),
            _ => imported.cloned().unwrap_or(format!("/{head}/")),
        };
        follow(start, &mut tokens, &mut found);
    }
    found
}

/// Reads what comes after a `::`.
fn follow(path: String, tokens: &mut Peekable<IntoIter<&str>>, found: &mut Vec<String>) {
    match tokens.next().unwrap() {
        "{" => {
            while tokens.next_if_eq(&"}").is_none() {
                follow(path.clone(), tokens, found);
                while tokens.next_if(|token| ![",", "}"].contains(token)).is_some() {}
                tokens.next_if_eq(&",");
            }
        }
        name if tokens.peek() == Some(&"∷") => {
            tokens.next();
            follow(step(&path, name), tokens, found);
        }
        name => found.push(step(&path, name)),
    }
}

fn step(path: &str, name: &str) -> String {
    match name {
        "self" => path.to_owned(),
        "super" => path.trim_end_matches('/').trim_end_matches(|c| c != '/').to_owned(),
        _ => format!("{path}{name}/"),
    }
}

fn code<'a>(text: &'a str, comment: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter(move |line| !line.trim_start().starts_with(comment))
}

fn read(path: &str, modules: &mut Modules) {
    let full = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    if let Some(stem) = path.strip_suffix(".rs") {
        let module = format!("{stem}/").replace("/mod/", "/").replace("/lib/", "/");
        let text = modules.entry(module.replace("/main/", "/")).or_default();
        text.push_str(&std::fs::read_to_string(full).unwrap());
    } else if full.is_dir() {
        for entry in full.read_dir().unwrap() {
            read(&format!("{path}/{}", entry.unwrap().file_name().display()), modules);
        }
    } else {
        assert!(full.exists(), "{path}");
    }
}
