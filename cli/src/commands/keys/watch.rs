//! `keys push --watch`: follows a cluster's keys until it is told to stop.

use std::io;
use std::time::Duration;

use keywell_model::keys::{KeySet, PublicKey};
use keywell_model::state::Status;
use keywell_model::{Period, Reason};
use tokio::signal;

use super::list;
use crate::cluster::ClusterId;
use crate::context::Context;
use crate::error::{Error, Exit, Result};
use crate::source::Keys;
use crate::ui::caution;

/// A key leaves the source only when this many reads in a row lack it. Behind a load balancer,
/// API servers answer with different keys in turn for as long as a rolling restart lasts.
const READS_TO_FORGET: u32 = 10;

pub(super) async fn run(
    context: &Context,
    cluster: &str,
    interval: Period,
    push: impl AsyncFn(&Keys) -> Result<Status>,
) -> Result<Exit> {
    tokio::select! {
        // Polled first, so that the handlers are in place before the first push.
        biased;
        Ok(()) = stop_request() => context.ui.note("Stopped."),
        error = follow(context, cluster, interval, push) => return Err(error),
    }
    Ok(Exit::Fine)
}

async fn follow(
    context: &Context,
    cluster: &str,
    interval: Period,
    push: impl AsyncFn(&Keys) -> Result<Status>,
) -> Error {
    let interval = Duration::from(interval).max(Duration::from_secs(1));
    let (mut recent, mut pushed, mut last_problem) = (Recent::default(), None, None);
    loop {
        // The kubeconfig is read anew each time, since its credential may have been renewed.
        let round = async {
            let keys = recent.add(Keys::of_cluster(cluster).await?);
            if pushed.as_ref() != Some(&keys) {
                list::show(context, &push(&keys).await?)?;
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
            Some(problem) => context.ui.problem(caution("will try again"), problem),
            None => context.ui.note("Following the cluster again."),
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
    error.exit == Exit::NotReady || error.problem.reason.is_transient()
}

/// The keys that a cluster has served lately.
#[derive(Default)]
struct Recent {
    cluster: ClusterId,
    /// Each with the number of reads since one last had it.
    keys: Vec<(PublicKey, u32)>,
}

impl Recent {
    fn add(&mut self, Keys { set, cluster }: Keys) -> Keys {
        // Keys of the old cluster must not vouch for a new one.
        if self.cluster != cluster {
            *self = Self { cluster: cluster.clone(), keys: Vec::new() };
        }
        self.keys.retain_mut(|(key, misses)| {
            *misses += 1;
            *misses < READS_TO_FORGET && set.keys.iter().all(|served| served.kid() != key.kid())
        });
        self.keys.extend(set.keys.into_iter().map(|key| (key, 0)));
        self.keys.sort_by(|(a, _), (b, _)| a.kid().cmp(b.kid()));
        Keys {
            set: KeySet { keys: self.keys.iter().map(|(key, _)| key.clone()).collect() },
            cluster,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::public_key;

    fn served(key: usize, uid: &str) -> Keys {
        let cluster = ClusterId { uid: Some(uid.to_owned()), authority: None };
        Keys { set: KeySet { keys: vec![public_key(key)] }, cluster }
    }

    #[test]
    fn key_sets_that_come_in_turn_do_not_flap() {
        let mut recent = Recent::default();
        let seen: Vec<_> = (0..30).map(|read| recent.add(served(read % 2, "a"))).collect();
        assert_eq!(seen[1].set.keys.len(), 2);
        assert!(seen[1..].iter().all(|keys| *keys == seen[1]));
    }

    #[test]
    fn a_key_that_stays_away_is_forgotten() {
        let mut recent = Recent::default();
        recent.add(served(0, "a"));
        let sizes: Vec<_> =
            (0..READS_TO_FORGET).map(|_| recent.add(served(1, "a")).set.keys.len()).collect();
        assert_eq!(sizes, [2, 2, 2, 2, 2, 2, 2, 2, 2, 1]);
    }

    #[test]
    fn another_cluster_inherits_no_key() {
        let mut recent = Recent::default();
        recent.add(served(0, "a"));
        assert_eq!(recent.add(served(1, "b")), served(1, "b"));
    }
}
