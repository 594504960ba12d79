//! `keys push --watch`: follows a cluster's keys until it is told to stop.

use std::io;
use std::time::Duration;

use keywell::base::{Error, ErrorKind, Keys, Result};
use keywell::cluster::{Cluster, RecentKeys};
use keywell_model::{Period, Reason};
use tokio::signal;

use crate::ui::{Ui, caution};

pub(super) async fn run(
    ui: &Ui,
    cluster: &str,
    interval: Period,
    push: impl AsyncFn(Keys) -> Result<()>,
) -> Result<()> {
    tokio::select! {
        // Polled first, so that the handlers are in place before the first push.
        biased;
        Ok(()) = stop_request() => ui.tell("Stopped."),
        error = follow(ui, cluster, interval, push) => return Err(error),
    }
    Ok(())
}

async fn follow(
    ui: &Ui,
    cluster: &str,
    interval: Period,
    push: impl AsyncFn(Keys) -> Result<()>,
) -> Error {
    let interval = Duration::from(interval).max(Duration::from_secs(1));
    let (mut recent, mut pushed, mut last_problem) = (RecentKeys::default(), None, None);
    loop {
        // The kubeconfig is read anew each time, since its credential may have been renewed.
        let round = async {
            let keys = recent.add(Cluster::open(cluster).await?.keys().await?);
            if pushed.as_ref() != Some(&keys) {
                push(keys.clone()).await?;
                pushed = Some(keys);
            }
            Result::<()>::Ok(())
        };
        let problem = match round.await {
            Ok(()) => None,
            // Wrong settings show before the first push. After it, only another cluster is fatal.
            Err(error) if error.problem.reason == Reason::Claimed => return error,
            Err(error) if pushed.is_none() && !is_passing(&error) => return error,
            Err(error) => Some(error.problem),
        };
        match &problem {
            _ if problem == last_problem => {}
            Some(problem) => ui.problem(caution("will try again"), problem),
            None => ui.tell("Following the cluster again."),
        }
        last_problem = problem;
        tokio::time::sleep(interval).await;
    }
}

/// As a container's first process, keywell would otherwise ignore these signals.
#[cfg(unix)]
async fn stop_request() -> io::Result<()> {
    let mut terminate = signal::unix::signal(signal::unix::SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        interrupt = signal::ctrl_c() => interrupt,
    }
}

#[cfg(not(unix))]
async fn stop_request() -> io::Result<()> {
    signal::ctrl_c().await
}

fn is_passing(error: &Error) -> bool {
    error.kind == ErrorKind::NotReady || error.problem.reason.is_transient()
}
