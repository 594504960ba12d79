//! The keys that a cluster has served lately.

use keywell_model::keys::{KeySet, PublicKey};

use crate::base::{ClusterId, Keys};

/// A key leaves the source only when this many reads in a row lack it. Behind a load balancer,
/// API servers answer with different keys in turn for as long as a rolling restart lasts.
const READS_TO_FORGET: u32 = 10;

#[derive(Default)]
pub struct RecentKeys {
    cluster: ClusterId,
    /// Each with the number of reads since one last had it.
    keys: Vec<(PublicKey, u32)>,
}

impl RecentKeys {
    pub fn add(&mut self, Keys { set, cluster }: Keys) -> Keys {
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
        let keys = self.keys.iter().map(|(key, _)| key.clone()).collect();
        Keys { set: KeySet { keys }, cluster }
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
        let mut recent = RecentKeys::default();
        let seen: Vec<_> = (0..30).map(|read| recent.add(served(read % 2, "a"))).collect();
        assert_eq!(seen[1].set.keys.len(), 2);
        assert!(seen[1..].iter().all(|keys| *keys == seen[1]));
    }

    #[test]
    fn a_key_that_stays_away_is_forgotten() {
        let mut recent = RecentKeys::default();
        recent.add(served(0, "a"));
        let sizes: Vec<_> =
            (0..READS_TO_FORGET).map(|_| recent.add(served(1, "a")).set.keys.len()).collect();
        assert_eq!(sizes, [2, 2, 2, 2, 2, 2, 2, 2, 2, 1]);
    }

    #[test]
    fn another_cluster_inherits_no_key() {
        let mut recent = RecentKeys::default();
        recent.add(served(0, "a"));
        assert_eq!(recent.add(served(1, "b")), served(1, "b"));
    }
}
