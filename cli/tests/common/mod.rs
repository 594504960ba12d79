//! Runs the binary in an empty folder, with nothing of the user's environment.

use std::fs;
use std::process::{Command, Output};

use tempfile::TempDir;

pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(TempDir::new().expect("a temporary folder"));
        for (name, content) in files {
            folder.write(name, content);
        }
        folder
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).expect("the folder is writable");
    }

    /// `keywell` with the words of `arguments`.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_keywell"));
        command.args(arguments.split_whitespace()).current_dir(self.0.path()).env_clear();
        command.env("HOME", self.0.path()).env("AWS_EC2_METADATA_DISABLED", "true");
        // Nothing listens here, so a command that goes online by mistake fails.
        command.env("AWS_ENDPOINT_URL", "http://127.0.0.1:0");
        command
    }

    /// The command, both streams and the exit code, for a snapshot.
    pub(crate) fn run(&self, arguments: &str) -> String {
        format!("$ keywell {arguments}\n{}", transcript(&mut self.command(arguments)))
    }
}

pub(crate) fn transcript(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().expect("the binary runs");
    let streams = [("stderr", stderr), ("stdout", stdout)].into_iter();
    let streams = streams.filter(|(_, bytes)| !bytes.is_empty());
    let streams =
        streams.map(|(name, bytes)| format!("--- {name}\n{}", String::from_utf8_lossy(&bytes)));
    format!("{}--- {status}\n", streams.collect::<String>())
}
