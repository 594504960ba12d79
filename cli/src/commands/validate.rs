use std::path::PathBuf;

use keywell::base::{Result, count};
use keywell_model::manifest::{Finding, Manifest, Reading};
use keywell_shared::party::reader;
use serde::Serialize;

use super::common::{Context, Exit, files};
use crate::ui::{Line, Text, bad, dim, good, spans};

/// Check manifests offline, and report every mistake with its line
///
/// Needs no stack and no credentials. What depends on a stack, such as a name that another issuer
/// holds, is for `keywell plan` to find.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell validate home.yaml
  keywell validate issuers/*.yaml --json")]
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
        let reading = reader().read(&bytes);
        if !context.ui.is_json {
            context.ui.findings(&file, &reading);
        }
        text.push(summary(&file, &reading));
        let valid = reading.manifest.is_some();
        files.push(FileReport { file, valid, findings: reading.findings });
    }
    let valid = files.iter().all(|file| file.valid);
    if valid {
        text.push(spans![dim("Not checked: that the IAM policies, connections and issuers that are named exist, and what the boundary cuts. `keywell plan` does that.")]);
    }
    context.ui.show(&Report { valid, files }, text)?;
    Ok(if valid { Exit::Fine } else { Exit::Failed })
}

fn summary(file: &str, reading: &Reading) -> Line {
    match &reading.manifest {
        Some(Manifest { name, identities, .. }) => {
            let content =
                format!(": the issuer {name}, with {}", count(identities.len(), "identity"));
            spans![file, " is ", good("valid"), content]
        }
        None => spans![file, " has ", bad(files::errors(reading))],
    }
}
