//! What the user hands over in a file or on stdin.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use keywell_model::{Problem, Reason, Result, text};
use secrecy::SecretString;

/// Above the limit of every kind of file, so that its reader is the one to refuse it.
const MAX_BYTES: u64 = 4 << 20;

/// Reads a file, or stdin for `-`.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |error: io::Error| {
        let message = format!("cannot read {}: {error}", name(path));
        Problem::new(Reason::InvalidInput, message, "check the path and its permissions")
    };
    let source: Box<dyn Read> = if is_stdin(path) {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(unreadable)?)
    };
    let mut bytes = Vec::new();
    source.take(MAX_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(bytes)
}

/// Reads a stdin that nobody named, which ssh or a CI runner may hold open for ever.
pub(crate) fn read_pipe() -> Result<Vec<u8>> {
    const PATIENCE: Duration = Duration::from_secs(20);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(read(Path::new("-"))));
    receiver.recv_timeout(PATIENCE).unwrap_or_else(|_| {
        Err(Problem::new(
            Reason::InvalidInput,
            format!("stdin is still open after {}s", PATIENCE.as_secs()),
            "close it, or redirect it from /dev/null",
        ))
    })
}

/// Reads a token or another secret. A terminal is asked for `what`, and does not show the answer.
pub(crate) fn read_secret(path: &Path, what: &str) -> Result<SecretString> {
    let secret = if is_stdin(path) && io::stdin().is_terminal() {
        rpassword::prompt_password(format!("Paste the {what} (it is not shown): ")).map_err(
            |error| {
                let message = format!("cannot ask for the {what}: {error}");
                Problem::new(Reason::InvalidInput, message, "pipe it to stdin")
            },
        )?
    } else {
        text::decode(&read(path)?)
    };
    let refuse = |flaw| {
        let hint = format!("give the {what} and nothing else");
        Err(Problem::new(Reason::InvalidInput, format!("{} {flaw}", name(path)), hint))
    };
    match secret.trim() {
        "" => refuse("is empty"),
        secret if !secret.chars().all(|c| c.is_ascii_graphic()) => {
            refuse("holds spaces, several lines or unusual characters")
        }
        secret => Ok(secret.into()),
    }
}

/// What messages call the file.
pub(crate) fn name(path: &Path) -> String {
    if is_stdin(path) { "stdin".to_owned() } else { path.display().to_string() }
}

pub(crate) fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}
