//! The timer, and the other programs that a node runs.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use keywell_model::{Problem, Reason, Result};
use tokio::process::Command;

use super::disk;
use crate::snippet::systemd_word;

pub(super) const TIMER: &str = "keywell-node.timer";
const SERVICE: &str = "keywell-node.service";
const PATIENCE: Duration = Duration::from_secs(60);

const TIMER_UNIT: &str = "\
[Unit]
Description=Rotate this node's service account signing key

[Timer]
OnActiveSec=1min
OnUnitInactiveSec=5min
RandomizedDelaySec=30s

[Install]
WantedBy=timers.target
";

/// A run that only waits exits with 4. With `User`, a named AWS profile finds its files, and
/// with `KillMode`, a server that `--restart` has started outlives the run.
fn service_unit(program: &Path) -> String {
    format!(
        "\
[Unit]
Description=Rotate this node's service account signing key
Wants=network-online.target
After=network-online.target

[Service]
Type=oneshot
User=root
KillMode=process
ExecStart={} node rotate
SuccessExitStatus=4
",
        systemd_word(&program.display().to_string())
    )
}

pub(super) async fn start_timer(program: &Path) -> Result<()> {
    // systemd warns of a unit that not everyone can read.
    let model = Path::new("/etc/passwd");
    disk::write(&unit(SERVICE), &service_unit(program), model)?;
    disk::write(&unit(TIMER), TIMER_UNIT, model)?;
    let start = async {
        systemctl(&["daemon-reload"]).await?;
        systemctl(&["enable", "--now", TIMER]).await
    };
    start.await.map_err(|problem| {
        problem.with_hint(
            "without systemd, pass --no-timer, and run `keywell node rotate` every five minutes",
        )
    })
}

pub(super) async fn remove_timer() -> Result<()> {
    if disk::read(&unit(TIMER))?.is_some() {
        systemctl(&["disable", "--now", TIMER]).await?;
    }
    [SERVICE, TIMER].iter().try_for_each(|name| disk::remove(&unit(name)))
}

pub(super) async fn systemctl(arguments: &[&str]) -> Result<()> {
    execute("systemctl", arguments, PATIENCE).await
}

/// Its output goes to this program's log. A pipe would be held open by a server that it starts.
pub(super) async fn execute(program: &str, arguments: &[&str], limit: Duration) -> Result<()> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(std::io::stderr()).kill_on_drop(true);
    let cause = match tokio::time::timeout(limit, command.status()).await {
        Ok(Ok(status)) if status.success() => return Ok(()),
        Ok(Ok(status)) => format!("failed ({status})"),
        Ok(Err(error)) => format!("cannot be run: {error}"),
        Err(_) => "has not ended in time".to_owned(),
    };
    let message = format!("`{program} {}` {cause}", arguments.join(" "));
    Err(Problem::new(Reason::Refused, message, "run it yourself, to see why"))
}

fn unit(name: &str) -> PathBuf {
    Path::new("/etc/systemd/system").join(name)
}
