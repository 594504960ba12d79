//! What the CLIs of Vault and OpenBao take from the environment.

use std::path::{Path, PathBuf};

use keywell::base::{Error, Result};
use keywell_model::Reason;

use super::draft::{check_ca, read_ca};

/// The settings that `register` cannot follow, each with the way round.
const UNUSABLE: [(&str, &str); 5] = [
    ("SKIP_VERIFY", "keywell always checks certificates: give the server's own as --ca"),
    ("TLS_SERVER_NAME", "use a --url with a name that the certificate has"),
    ("CLIENT_CERT", "keywell has no client certificate: use a listener that asks for none"),
    ("PROXY_ADDR", "keywell calls from AWS, with no proxy: use an address that it can reach"),
    ("HTTP_PROXY", "keywell calls from AWS, with no proxy: use an address that it can reach"),
];

/// The name and the value of the variable that is set, if one is.
pub(super) fn variable(suffix: &str) -> Option<(String, String)> {
    ["VAULT", "BAO"].into_iter().find_map(|prefix| {
        let name = format!("{prefix}_{suffix}");
        let value = std::env::var(&name).ok().filter(|value| !value.is_empty())?;
        Some((name, value))
    })
}

/// From the first of a file, the PEM itself and a folder.
pub(super) fn ca_pem() -> Result<Option<String>> {
    if let Some((name, file)) = variable("CACERT") {
        return read_ca(Some(Path::new(&file))).map_err(|error| error.about(name));
    }
    if let Some((name, pem)) = variable("CACERT_BYTES") {
        return check_ca(&name, pem.as_bytes()).map(|()| Some(pem));
    }
    let Some((name, folder)) = variable("CAPATH") else {
        return Ok(None);
    };
    let entries = std::fs::read_dir(&folder).map_err(|error| {
        let message = format!("{name}: cannot read {folder}: {error}");
        Error::failed(Reason::NotFound, message, "correct it, or pass --ca")
    })?;
    let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    files.sort();
    let all = files
        .iter()
        .filter(|file| file.is_file())
        .filter_map(|file| read_ca(Some(file)).transpose());
    let pem = all.collect::<Result<Vec<_>>>().map_err(|error| error.about(&name))?.join("\n");
    check_ca(&name, pem.as_bytes()).map(|()| Some(pem))
}

/// For a server that was not reached: names a setting that the user's own CLI has, and keywell lacks.
pub(super) fn explain(error: Error) -> Error {
    let is_on =
        |(_, value): &(String, String)| !matches!(&*value.to_lowercase(), "0" | "f" | "false");
    let set =
        UNUSABLE.iter().find_map(|(suffix, fix)| Some((variable(suffix).filter(is_on)?.0, fix)));
    match set {
        Some((name, fix)) if error.problem.reason == Reason::Unavailable => {
            Error { problem: error.problem.with_hint(format!("{name} is set, and {fix}")), ..error }
        }
        _ => error,
    }
}
