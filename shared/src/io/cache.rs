//! A value that one run fetches once for all its issuers.

use std::rc::Rc;
use std::time::Instant;

use keywell_model::Result;
use tokio::sync::Mutex;

/// How new an observation has to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Freshness {
    /// From any time in this run. Enough to tell that there is nothing to do.
    Cached,
    /// From after the lease was taken. Needed for anything that will be acted on.
    Fresh,
}

/// Remembers a failure too, so that a service that is down costs a sweep one timeout.
pub(crate) struct Cache<T>(Mutex<Option<Fetched<T>>>);

struct Fetched<T> {
    started: Instant,
    value: Result<Rc<T>>,
}

impl<T> Cache<T> {
    pub(crate) async fn get(
        &self,
        freshness: Freshness,
        fetch: impl Future<Output = Result<T>>,
    ) -> Result<Rc<T>> {
        let asked = Instant::now();
        let mut slot = self.0.lock().await;
        // A fetch that began while this caller waited is fresh enough, so those in a queue share one.
        if let Some(known) =
            slot.as_ref().filter(|known| freshness == Freshness::Cached || known.started > asked)
        {
            return known.value.clone();
        }
        let started = Instant::now();
        slot.insert(Fetched { started, value: fetch.await.map(Rc::new) }).value.clone()
    }
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}
