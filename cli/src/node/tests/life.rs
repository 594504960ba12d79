//! From moving in to the way back, and the slips between.

use keywell_model::Reason;
use keywell_model::keys::Fingerprint;

use super::machine::Cluster;
use super::promises::NODES;
use super::world::{DAY, Disk, HOUR, Host, PERIOD, World, new_key};
use crate::base::ApiServer;
use crate::node::state::State;

const WEEK: u64 = 7 * DAY;

impl Cluster {
    fn original(&self) -> Fingerprint {
        self.world().original.signer.fingerprint().clone()
    }

    fn signer(&self, name: &str) -> Fingerprint {
        self.world().host(name).signers.last().unwrap().clone()
    }

    fn accepting(&self, key: &Fingerprint) -> usize {
        self.world().servers().filter(|(_, server)| server.setup.accepts(key)).count()
    }

    fn awaited(&self, name: &str) -> String {
        self.rotate(name).unwrap().problems.iter().map(|it| format!("{it}; ")).collect()
    }

    fn edit(&self, name: &str, edit: impl FnOnce(&mut State)) {
        edit(self.world().host(name).disk.state.as_mut().unwrap());
    }

    fn join(&self, name: &str) {
        let disk = Disk { has_flags: true, ..Disk::default() };
        self.world().hosts.insert(name.into(), Host { disk, ..Host::default() });
        self.init(name).unwrap();
        self.world().start_server(name);
        assert!(self.world().host(name).server.is_none(), "it can start before its peers know it");
        self.live(3 * DAY);
        self.world().start_server(name);
        assert!(self.world().host(name).server.is_some());
    }

    fn leave(&self, name: &str) -> keywell_model::Result<()> {
        let original = self.world().original.clone();
        self.order(name, |state, observed| state.go_back(original, observed).map(|()| Vec::new()))
            .map(drop)
    }

    fn declare_leak(&self, name: &str) {
        self.world().excuses_refusals = true;
        let order = |state: &mut State, _: &_| {
            state.declare_leaked(state.own_keys());
            Ok(Vec::new())
        };
        self.order(name, order).unwrap();
    }
}

#[test]
fn nothing_restarts_until_every_server_is_enrolled() {
    let cluster = Cluster::new(World::new(0, &NODES));
    cluster.init("one").unwrap();
    cluster.init("two").unwrap();
    cluster.live(10 * DAY);
    assert!(cluster.awaited("one").contains("three to be enrolled"));
    assert_eq!((cluster.restarts(), cluster.world().has_cluster_flags), (0, false));

    cluster.init("three").unwrap();
    cluster.live(3 * DAY);
    assert_eq!((cluster.rotations(), cluster.restarts()), (vec![1; 3], 6));
    assert!(cluster.world().stack.others.is_empty() && cluster.world().has_cluster_flags);
}

#[test]
fn a_restart_waits_for_the_window() {
    let cluster = Cluster::moved_in(0);
    cluster.edit("one", |state| state.settings.window = "02:00-03:00".parse().unwrap());
    cluster.world().pass(PERIOD);
    let old = cluster.signer("one");
    while cluster.signer("one") == old {
        cluster.world().pass(HOUR / 4);
        cluster.rotate("one").unwrap();
    }
    let now = cluster.world().now;
    assert_eq!(super::machine::time(now.cast_signed()).strftime("%H").to_string(), "02");
}

#[test]
fn the_original_stays_for_secrets_stale_tokens_and_uncapped_ones() {
    let cluster = Cluster::enrolled(0, &NODES);
    NODES.iter().for_each(|name| cluster.edit(name, |it| it.settings.old_tokens_last = None));
    let drop = || {
        cluster.order("two", |state, observed| state.drop_originals(observed).map(|()| Vec::new()))
    };
    assert!(drop().unwrap_err().message.contains("may still sign"));

    cluster.world().token_secrets = vec!["ci/deployer".into()];
    cluster.live(40 * DAY);
    assert!(cluster.awaited("one").contains("ci/deployer"));
    cluster.world().token_secrets.clear();
    cluster.world().host("three").server.as_mut().unwrap().stale_tokens += 1;
    cluster.tick();
    assert!(cluster.awaited("one").contains("past its first hour"));
    cluster.live(400 * DAY);
    assert!(cluster.awaited("one").contains("before the cap"));
    assert_eq!(cluster.accepting(&cluster.original()), 3);

    drop().unwrap();
    (0..3).for_each(|_| cluster.tick());
    assert_eq!(
        (cluster.accepting(&cluster.original()), cluster.awaited("one")),
        (0, String::new())
    );
}

#[test]
fn a_key_stays_while_a_client_uses_stale_tokens() {
    let cluster = Cluster::moved_in(0);
    let old = cluster.signer("one");
    for _ in 0..(2 * PERIOD / WEEK) {
        cluster.world().host("two").server.as_mut().unwrap().stale_tokens += 1;
        cluster.live(WEEK);
    }
    assert!(cluster.rotations()[0] >= 3 && cluster.accepting(&old) == 3);
    cluster.live(PERIOD + 35 * DAY);
    assert_eq!(cluster.accepting(&old), 0);
}

#[test]
fn a_node_joins_and_another_goes_for_good() {
    for seed in 0..4 {
        let cluster = Cluster::moved_in(seed);
        cluster.world().is_rough = true;
        cluster.join("four");
        cluster.live(DAY);
        cluster.world().is_rough = false;
        let forget = |name| cluster.order("one", |state, observed| state.forget(name, observed));
        assert!(forget("two").unwrap_err().message.contains("still answers"));
        assert_eq!(forget("tow").unwrap_err().hint, "did you mean `two`?");

        let gone = cluster.signer("two");
        cluster.world().power_off("two");
        cluster.world().roster.turn = Some("two".into());
        forget("two").unwrap();
        cluster.join("two");
        cluster.live(2 * PERIOD);
        assert!(cluster.rotations().iter().all(|&count| count >= 1));
        assert!(
            cluster.accepting(&gone) == 0 && !cluster.world().stack.published.contains_key(&gone)
        );
    }
}

#[test]
fn a_node_is_replaced_under_its_own_name() {
    let cluster = Cluster::moved_in(0);
    cluster.world().power_off("two");
    cluster.join("two");
    cluster.live(PERIOD + DAY);
    assert_eq!(cluster.awaited("two"), "");
}

#[test]
fn a_leak_waits_for_no_window_peer_or_aws() {
    let cluster = Cluster::moved_in(0);
    let entry = cluster.world().roster.nodes["one"].clone();
    let leaked = Vec::from_iter(entry.active_keys().map(|key| key.fingerprint().clone()));
    cluster.edit("two", |state| state.settings.window = "02:00-03:00".parse().unwrap());
    cluster.world().power_off("three");
    cluster.world().roster.turn = Some("three".into());
    cluster.world().stack.is_down = true;

    cluster.declare_leak("one");
    assert!(cluster.awaited("one").contains("may still be published"));
    assert!(cluster.awaited("one").contains("two to drop a leaked key"));
    cluster.tick();
    assert!(leaked.iter().all(|key| cluster.accepting(key) == 0));
    assert_eq!(cluster.accepting(&cluster.signer("one")), 2);

    cluster.world().stack.is_down = false;
    cluster.world().reboot("three");
    cluster.tick();
    assert!(
        leaked
            .iter()
            .all(|key| cluster.accepting(key) == 0 && cluster.world().stack.revoked.contains(key))
    );
}

#[test]
fn a_leaked_original_goes_from_every_node_and_bars_the_way_back() {
    let cluster = Cluster::enrolled(0, &NODES);
    cluster.declare_leak("two");
    (0..2).for_each(|_| cluster.tick());
    assert_eq!(cluster.accepting(&cluster.original()), 0);
    assert!(NODES.iter().all(|name| cluster.accepting(&cluster.signer(name)) == 3));
    let original = cluster.original();
    assert!(cluster.world().stack.revoked.contains(&original));
    assert!(cluster.leave("one").unwrap_err().message.contains("has leaked"));
}

#[test]
fn a_revoked_signer_is_replaced_but_locks_nobody_out() {
    let cluster = Cluster::moved_in(0);
    let revoked = cluster.signer("one");
    cluster.world().excuses_refusals = true;
    cluster.world().stack.revoked.insert(revoked.clone());
    cluster.world().sweep();
    (0..3).for_each(|_| cluster.tick());
    assert_ne!(cluster.signer("one"), revoked);
    assert_eq!(cluster.accepting(&revoked), 3);
}

#[test]
fn the_way_back_leaves_the_cluster_as_it_was() {
    for seed in 0..4 {
        let cluster = Cluster::moved_in(seed);
        cluster.leave("one").unwrap();
        cluster.live(10 * DAY);
        assert!(cluster.awaited("one").contains("every node to go back"));
        cluster.init("one").unwrap();
        cluster.live(3 * DAY);
        assert_ne!(cluster.signer("one"), cluster.original());

        NODES.iter().for_each(|name| cluster.leave(name).unwrap());
        cluster.world().is_rough = true;
        cluster.live(15 * DAY);
        let world = cluster.world();
        assert!(world.servers().all(|(_, server)| server.setup == world.original));
        assert!(world.hosts.values().all(|host| host.disk.state.is_none() && !host.has_timer));
        assert!(
            world.version.is_none() && !world.has_cluster_flags && world.stack.nodes.is_empty()
        );
        assert_eq!(
            Vec::from_iter(world.stack.published.keys()),
            [world.original.signer.fingerprint()]
        );
    }
}

#[test]
fn a_lost_or_restored_roster_and_a_lost_state_refuse_no_token() {
    let cluster = Cluster::moved_in(0);
    let backup = cluster.world().roster.clone();
    let slips: [&dyn Fn(); 3] = [
        &|| cluster.world().roster = Default::default(),
        &|| cluster.world().roster = backup.clone(),
        &|| {
            cluster.world().host("two").disk.state = None;
            cluster.init("two").unwrap();
        },
    ];
    for slip in slips {
        cluster.live(PERIOD);
        let before = cluster.rotations();
        cluster.world().pass(PERIOD);
        slip();
        assert!(NODES.iter().all(|name| !cluster.rotate(name).unwrap().has_fault()));
        cluster.live(5 * DAY);
        assert!(cluster.rotations().iter().zip(before).all(|(&now, before)| now > before));
        assert_eq!(cluster.awaited("two"), "");
    }
}

#[test]
fn a_restored_disk_and_lost_flags_are_repaired_at_once() {
    let cluster = Cluster::moved_in(0);
    let backup = cluster.world().host("one").disk.clone();
    cluster.live(3 * PERIOD);
    let without_flags = Disk { has_flags: false, ..cluster.world().host("one").disk.clone() };
    for disk in [without_flags, backup.clone()] {
        cluster.world().excuses_refusals = true;
        cluster.world().host("one").disk = disk;
        cluster.world().reboot("one");
        (0..3).for_each(|_| cluster.tick());
        assert!(NODES.iter().all(|name| cluster.accepting(&cluster.signer(name)) == 3));
    }
    cluster.live(3 * DAY);
    assert_ne!(&cluster.signer("one"), backup.signing.unwrap().fingerprint());
    assert!(cluster.rotate("two").unwrap().problems.iter().all(|it| it.reason != Reason::Foreign));
}

#[test]
fn a_restored_roster_brings_no_dropped_key_back() {
    let cluster = Cluster::enrolled(0, &NODES);
    let before_the_switch = cluster.world().roster.clone();
    cluster.live(5 * DAY);
    let after_it = cluster.world().roster.clone();
    cluster.live(PERIOD + 5 * DAY);
    for backup in [before_the_switch, after_it] {
        cluster.world().roster = backup;
        for name in NODES.iter().cycle().take(12) {
            cluster.rotate(name).unwrap();
            assert_eq!(cluster.accepting(&cluster.original()), 0);
        }
    }
}

#[test]
fn the_key_of_a_backup_that_is_one_rotation_old_is_soon_replaced() {
    let cluster = Cluster::moved_in(0);
    let old = cluster.signer("one");
    let backup = cluster.world().host("one").disk.clone();
    cluster.live(PERIOD - 20 * DAY);
    cluster.world().excuses_refusals = true;
    cluster.world().host("one").disk = backup;
    cluster.world().reboot("one");
    cluster.live(5 * DAY);
    assert_ne!(cluster.signer("one"), old);
}

#[test]
fn a_leak_takes_a_key_that_is_no_longer_listed_but_still_accepted() {
    let cluster = Cluster::moved_in(0);
    let old = cluster.signer("one");
    cluster.live(PERIOD);
    assert!(!cluster.world().roster.lists(&old));
    assert_eq!(cluster.accepting(&old), 3);
    cluster.declare_leak("one");
    cluster.tick();
    assert_eq!(cluster.accepting(&old), 0);
}

#[test]
fn a_removed_nodes_timer_changes_nothing_and_it_joins_like_a_new_one() {
    let cluster = Cluster::moved_in(0);
    cluster.world().host("two").server = None;
    cluster.order("one", |state, observed| state.forget("two", observed)).unwrap();
    cluster.live(5 * DAY);
    assert_eq!(cluster.awaited("one"), "");
    assert!(cluster.awaited("two").contains("no longer list it"));

    cluster.init("two").unwrap();
    assert!(!cluster.rotate("two").unwrap().has_joined());
    cluster.live(3 * DAY);
    cluster.world().start_server("two");
    cluster.tick();
    assert_eq!(cluster.awaited("two"), "");
}

#[test]
fn init_mends_an_old_signing_file_and_a_spell_without_the_cap() {
    let cluster = Cluster::moved_in(0);
    cluster.edit("one", |state| state.tokens_end = state.clock.after(ApiServer::UNCAPPED));
    cluster.edit("one", State::hurry);
    cluster.live(5 * DAY);
    assert!(cluster.awaited("one").contains("without the cap"));
    let (old, other) = (cluster.signer("one"), new_key());
    cluster.world().host("one").disk.signing = Some(other);
    cluster.init("one").unwrap();
    cluster.live(35 * DAY);
    assert_ne!(cluster.signer("one"), old);
}
