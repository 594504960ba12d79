//! What a warm function remembers between requests.

use std::cell::RefCell;
use std::collections::BTreeMap;

use jiff::Timestamp;
use keywell_model::Period;

/// Callers choose the issuer's name, so they could otherwise fill the memory.
const CAPACITY: usize = 128;

/// Ages are by the wall clock, which certainly goes on while Lambda freezes the process.
pub(super) struct Cache<K, V> {
    lifetime: Period,
    entries: RefCell<BTreeMap<K, (Timestamp, V)>>,
}

impl<K: Ord + Clone, V: Clone> Cache<K, V> {
    pub(super) fn new(lifetime: Period) -> Self {
        Self { lifetime, entries: RefCell::default() }
    }

    pub(super) fn get(&self, key: &K, now: Timestamp) -> Option<V> {
        let entries = self.entries.borrow();
        let entry = entries.get(key).filter(|(since, _)| is_within(self.lifetime, *since, now));
        entry.map(|(_, value)| value.clone())
    }

    /// `now` is from before the value was fetched, so that a slow fetch counts towards its age.
    pub(super) fn put(&self, key: K, value: V, now: Timestamp) {
        let mut entries = self.entries.borrow_mut();
        entries.retain(|_, (since, _)| is_within(self.lifetime, *since, now));
        entries.insert(key, (now, value));
        let oldest = entries.iter().min_by_key(|(_, (since, _))| *since);
        if entries.len() > CAPACITY
            && let Some(oldest) = oldest.map(|(key, _)| key.clone())
        {
            entries.remove(&oldest);
        }
    }

    pub(super) fn forget(&self, key: &K) {
        self.entries.borrow_mut().remove(key);
    }
}

pub(super) fn is_within(period: Period, since: Timestamp, now: Timestamp) -> bool {
    (since..period.after(since)).contains(&now)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: usize) -> Timestamp {
        Timestamp::from_second(second.try_into().unwrap()).unwrap()
    }

    #[test]
    fn an_entry_lasts_its_lifetime_and_no_clock_step_extends_it() {
        let cache = Cache::new(Period::from_secs(5));
        cache.put("key", 1, at(100));
        assert_eq!(
            [99, 100, 104, 105].map(|now| cache.get(&"key", at(now))),
            [None, Some(1), Some(1), None]
        );
    }

    #[test]
    fn the_oldest_entry_makes_room() {
        let cache = Cache::new(Period::from_secs(1000));
        (0..=CAPACITY).for_each(|key| cache.put(key, (), at(key)));
        assert_eq!([0, 1].map(|key| cache.get(&key, at(CAPACITY))), [None, Some(())]);
    }
}
