//! Running until told to stop.

use std::io;

use keywell::base::{Error, ErrorKind, Result};
use tokio::signal;

use crate::ui::Ui;

/// `work` ends only by failing for good.
pub(crate) async fn until_stopped(ui: &Ui, work: impl Future<Output = Error>) -> Result<()> {
    tokio::select! {
        // Polled first, so that the handlers are in place before the work begins.
        biased;
        Ok(()) = stop_request() => ui.tell("Stopped."),
        error = work => return Err(error),
    }
    Ok(())
}

/// Whether trying again may help.
pub(crate) fn is_passing(error: &Error) -> bool {
    error.kind == ErrorKind::NotReady || error.problem.reason.is_transient()
}

/// As a container's first process, keywell would otherwise ignore these signals.
#[cfg(unix)]
pub(crate) async fn stop_request() -> io::Result<()> {
    let mut terminate = signal::unix::signal(signal::unix::SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        interrupt = signal::ctrl_c() => interrupt,
    }
}

#[cfg(not(unix))]
pub(crate) async fn stop_request() -> io::Result<()> {
    signal::ctrl_c().await
}
