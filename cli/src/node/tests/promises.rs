//! The promises of docs/promises.md. The world checks after every write that no live token is
//! refused, that no wait was cut short, and that one server restarts at a time.

use keywell_model::Reason;

use super::machine::{Cluster, time};
use super::world::{Breakage, DAY, HOUR, MINUTE, PERIOD, World, new_key};

pub(super) const NODES: [&str; 3] = ["one", "two", "three"];
const YEAR: u64 = 365 * DAY;

impl Cluster {
    pub(super) fn enrolled(seed: u64, names: &[&str]) -> Self {
        let cluster = Self::new(World::new(seed, names));
        names.iter().for_each(|name| cluster.init(name).unwrap());
        cluster
    }

    /// Every node has its own key, and the original is gone.
    pub(super) fn moved_in(seed: u64) -> Self {
        let cluster = Self::enrolled(seed, &NODES);
        cluster.live(35 * DAY);
        assert_eq!(cluster.rotations(), [1; 3]);
        assert_eq!(cluster.rotate("one").unwrap().problems, []);
        cluster
    }

    /// Timers fire in bursts, since every five minutes would take a test too long.
    pub(super) fn live(&self, seconds: u64) {
        let end = self.world().now + seconds;
        while self.world().now < end {
            let gap = self.world().random.choice([5 * MINUTE, 5 * MINUTE, 3 * HOUR, 20 * HOUR]);
            self.world().pass(gap.unwrap());
            self.tick();
        }
    }

    pub(super) fn rotations(&self) -> Vec<usize> {
        self.world().hosts.values().map(|host| host.signers.len() - 1).collect()
    }

    pub(super) fn restarts(&self) -> usize {
        self.world().hosts.values().map(|host| host.restarts).sum()
    }

    /// One thing goes wrong for a while, and is put right.
    fn suffer(&self) {
        let mut world = self.world();
        let (name, length) =
            (world.random.choice(NODES).unwrap(), world.random.u64(HOUR..15 * DAY));
        let breakages = [Breakage::NothingHappens, Breakage::ServerExits, Breakage::CheckFails];
        match world.random.u8(..7) {
            0 => world.stack.is_down = true,
            1 => world.power_off(name),
            2 => world.host(name).has_timer = false,
            3 => world.host(name).clock_error = world.random.i64(-1_000_000_000..1_000_000_000),
            4 => world.reboot(name),
            _ => world.host(name).breakage = world.random.choice(breakages),
        }
        drop(world);
        self.live(length);
        let mut world = self.world();
        (world.stack.is_down, world.host(name).has_timer) = (false, true);
        if world.host(name).is_off {
            world.reboot(name);
        }
    }
}

#[test]
fn years_of_faults_refuse_no_live_token_and_end_in_rotation() {
    for seed in 0..4 {
        let cluster = Cluster::enrolled(seed, &NODES);
        cluster.world().is_rough = true;
        while cluster.world().now < 4 * YEAR {
            cluster.suffer();
        }
        cluster.world().is_rough = false;
        cluster.live(5 * DAY);
        assert!(cluster.rotations().iter().all(|&count| count >= 10), "{:?}", cluster.rotations());
        assert!(cluster.world().kills > 100);
        for name in NODES {
            assert!(!cluster.rotate(name).unwrap().has_fault(), "seed {seed}");
        }
        let world = cluster.world();
        let original = world.original.signer.fingerprint();
        assert!(
            world
                .servers()
                .all(|(_, it)| it.setup.accepted.len() <= 12 && !it.setup.accepts(original))
        );
    }
}

#[test]
fn a_period_costs_each_node_about_one_restart() {
    let cluster = Cluster::moved_in(1);
    let before = cluster.restarts();
    cluster.live(12 * PERIOD);
    let (rotations, restarts) =
        (cluster.rotations().iter().sum::<usize>() - 3, cluster.restarts() - before);
    assert_eq!(rotations, 36);
    assert!(restarts <= rotations * 5 / 4, "{restarts} restarts");
}

#[test]
fn rotation_waits_for_aws_a_peer_and_a_timer_and_the_due_date_passes() {
    let outages: [fn(&mut World); 3] = [
        |world| world.stack.is_down = true,
        |world| world.power_off("two"),
        |world| world.hosts.values_mut().for_each(|host| host.has_timer = false),
    ];
    for outage in outages {
        let cluster = Cluster::moved_in(2);
        let are_overdue = || {
            let world = cluster.world();
            Vec::from_iter(
                world.stack.nodes.values().map(|it| it.terms.due < time(world.now.cast_signed())),
            )
        };
        assert_eq!(are_overdue(), [false; 3]);
        outage(&mut cluster.world());
        cluster.live(PERIOD);
        assert_eq!((cluster.rotations(), are_overdue()), (vec![1; 3], vec![true; 3]));

        cluster.world().stack.is_down = false;
        cluster.world().reboot("two");
        cluster.world().hosts.values_mut().for_each(|host| host.has_timer = true);
        cluster.live(PERIOD * 2 / 3);
        assert_eq!((cluster.rotations(), are_overdue()), (vec![2; 3], vec![false; 3]));
    }
}

/// The node `one` is due, and all is ready.
fn at_the_switch(seed: u64) -> Cluster {
    let cluster = Cluster::moved_in(seed);
    cluster.world().pass(PERIOD);
    // A reboot before its next run would lose that time.
    cluster.world().host("one").disk.state.as_mut().unwrap().hurry();
    cluster
}

#[test]
fn a_failed_restart_is_undone_and_not_tried_again_for_a_day() {
    for breakage in [Breakage::NothingHappens, Breakage::ServerExits, Breakage::CheckFails] {
        let cluster = at_the_switch(3);
        let signer = || cluster.world().host("one").server.clone().unwrap().setup.signer;
        let old = signer();
        cluster.world().host("one").breakage = Some(breakage);
        assert!(cluster.rotate("one").unwrap().has_fault());
        assert_eq!((signer(), cluster.world().roster.turn.clone()), (old.clone(), None));

        cluster.world().pass(DAY - MINUTE);
        assert!(cluster.rotate("one").unwrap().has_fault());
        assert_eq!(signer(), old);
        cluster.world().pass(MINUTE);
        assert!(!cluster.rotate("one").unwrap().has_fault());
        assert_ne!(signer(), old);
    }
}

#[test]
fn a_kill_at_any_write_is_made_good_by_the_next_run() {
    for breakage in [None, Some(Breakage::CheckFails)] {
        let is_killed = |&writes: &usize| {
            let cluster = at_the_switch(writes as u64);
            cluster.world().host("one").breakage = breakage;
            cluster.rotate_until("one", Some(writes)).ok();
            cluster.live(10 * DAY);
            assert!(cluster.rotations().iter().all(|&count| count >= 2), "killed at {writes}");
            assert_eq!(cluster.rotate("one").unwrap().problems, []);
            cluster.world().kills == 1
        };
        assert!((0..).take_while(is_killed).count() >= 10);
    }
}

#[test]
fn a_jump_of_the_clock_shortens_no_wait() {
    let cluster = Cluster::enrolled(4, &NODES);
    for years in [5, -5, 20] {
        cluster.tick();
        cluster
            .world()
            .hosts
            .values_mut()
            .for_each(|it| it.clock_error = years * YEAR.cast_signed());
        cluster.world().pass(7 * HOUR);
        (0..3).for_each(|_| cluster.tick());
    }
    assert_eq!(cluster.rotations(), [0; 3]);
    cluster.live(2 * DAY);
    assert_eq!(cluster.rotations(), [1; 3]);
}

#[test]
fn a_key_in_the_bucket_is_never_accepted_and_fails_every_run() {
    let (cluster, stranger) = (Cluster::moved_in(5), new_key());
    cluster.world().stack.nodes.get_mut("two").unwrap().keys.push(stranger.public.clone());
    cluster.world().sweep();
    for name in NODES {
        let problem = cluster.rotate(name).unwrap().problems.remove(0);
        assert_eq!(problem.reason, Reason::Foreign);
        assert!(
            problem.hint.contains(&format!("keywell keys revoke home {}", stranger.fingerprint()))
        );
    }
    cluster.world().stack.others.insert("theirs".into(), stranger.public.clone());
    cluster.live(PERIOD);
    assert_eq!(cluster.rotations(), [2; 3]);
    assert!(cluster.world().servers().all(|(_, it)| !it.setup.accepts(stranger.fingerprint())));
}

#[test]
fn whoever_writes_the_roster_gets_no_key_published_or_revoked() {
    let (cluster, stranger) = (Cluster::moved_in(6), new_key());
    let mut world = cluster.world();
    world.excuses_refusals = true;
    let signer = world.roster.nodes["two"].signing.clone().unwrap();
    world.roster.leaked.insert(signer.fingerprint().clone());
    let entry = world.roster.nodes.get_mut("one").unwrap();
    (entry.signing, entry.next) = (Some(stranger.public.clone()), Some(stranger.public.clone()));
    drop(world);
    for _ in 0..20 {
        cluster.live(DAY / 4);
        assert!(!cluster.world().stack.published.contains_key(stranger.fingerprint()));
    }
    assert!(cluster.world().stack.revoked.is_empty());
}
