//! A value that one run fetches once for all its issuers.

use std::rc::Rc;

use tokio::sync::Mutex;

use crate::Result;

/// How new an observation has to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recency {
    /// From any time in this run. Enough to tell that there is nothing to do.
    ThisRun,
    /// From after the lease was taken. Needed for anything that will be acted on.
    Fresh,
}

/// Remembers a failure too, so that a service that is down costs a sweep one timeout.
pub(crate) struct Memo<T>(Mutex<Option<Result<Rc<T>>>>);

impl<T> Memo<T> {
    pub(crate) async fn get(
        &self,
        recency: Recency,
        fetch: impl Future<Output = Result<T>>,
    ) -> Result<Rc<T>> {
        let mut slot = self.0.lock().await;
        match &*slot {
            Some(known) if recency == Recency::ThisRun => known.clone(),
            _ => slot.insert(fetch.await.map(Rc::new)).clone(),
        }
    }
}

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}
