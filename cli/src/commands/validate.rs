use std::path::{Path, PathBuf};

use keywell_model::Reason;
use keywell_model::manifest::{Finding, Manifest, Reading, Severity};
use serde::Serialize;

use crate::context::Context;
use crate::error::{Error, Exit, Result};
use crate::files;
use crate::ui::{Line, Text, Ui, bad, count, good, spans};

const EXAMPLES: &str = "\
Examples:
  keywell validate home.yaml
  keywell validate issuers/*.yaml --json";

/// Check manifests offline, and report every mistake with its line
///
/// Needs no stack and no credentials. What depends on a stack, such as a name that another issuer
/// holds, is for `keywell plan` to find.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The manifests, or - for stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    valid: bool,
    files: Vec<FileReport>,
}

#[derive(Serialize)]
struct FileReport {
    file: String,
    valid: bool,
    findings: Vec<Finding>,
}

pub(crate) fn run(context: &Context, args: &Args) -> Result<Exit> {
    let contents = args.files.iter().map(|path| Ok((files::name(path), files::read(path)?)));
    let (mut files, mut text) = (Vec::new(), Text::default());
    for (file, bytes) in contents.collect::<Result<Vec<_>>>()? {
        let reading = keywell_shared::party::reader().read(&bytes);
        if !context.ui.is_json() {
            context.ui.findings(&file, &reading);
        }
        text.push(summary(&file, &reading));
        files.push(FileReport {
            file,
            valid: reading.manifest.is_some(),
            findings: reading.findings,
        });
    }
    let valid = files.iter().all(|file| file.valid);
    context.ui.show(&Report { valid, files }, &text)?;
    Ok(if valid { Exit::Fine } else { Exit::Failed })
}

/// Reads a manifest that a command needs, and shows what is wrong with it.
pub(super) fn load(ui: &Ui, path: &Path) -> Result<(Manifest, Vec<u8>)> {
    let (file, bytes) = (files::name(path), files::read(path)?);
    if ui.is_json() {
        // The one JSON document has to hold the mistakes themselves.
        keywell_shared::party::reader().parse(&bytes).map_err(|problem| problem.about(&file))?;
    }
    let reading = keywell_shared::party::reader().read(&bytes);
    ui.findings(&file, &reading);
    let message = format!("{file} has {}", count(errors(&reading), "error"));
    let invalid = || Error::failed(Reason::InvalidManifest, message, "");
    Ok((reading.manifest.ok_or_else(invalid)?, bytes))
}

fn summary(file: &str, reading: &Reading) -> Line {
    match &reading.manifest {
        Some(Manifest { name, identities, .. }) => {
            let content =
                format!(": the issuer {name}, with {}", count(identities.len(), "identity"));
            spans![file, " is ", good("valid"), content]
        }
        None => spans![file, " has ", bad(count(errors(reading), "error"))],
    }
}

fn errors(reading: &Reading) -> usize {
    reading.findings.iter().filter(|finding| finding.severity == Severity::Error).count()
}
