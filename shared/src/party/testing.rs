//! An assignment for a party's planner, from the `identities` of a manifest.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Assignment, Brief, Departure, Settings};
use crate::Name;
use crate::manifest::Manifest;
use crate::stack::Stack;
use crate::state::Holdings;

pub(super) struct Scene {
    stack: Stack,
    manifest: Manifest,
    connection: Name,
    pub held: Holdings,
    pub departure: Option<Departure>,
}

impl Scene {
    pub(super) fn new(connection: &'static str, identities: &str) -> Self {
        let yaml = format!("{{version: 1, name: home, identities: {identities}}}");
        let (manifest, _) = Manifest::parse(yaml.as_bytes()).unwrap();
        Self {
            stack: Stack::example(),
            manifest,
            connection: Name::literal(connection),
            held: Holdings::default(),
            departure: None,
        }
    }

    pub(super) fn at<S: Settings>(&self, second: i64) -> Assignment<'_, S> {
        Assignment::new(Brief {
            stack: &self.stack,
            issuer: &self.manifest.name,
            url: "https://id.example/home",
            connection: &self.connection,
            manifest: Some(&self.manifest),
            departing: None,
            owns_url: true,
            held: &self.held,
            departure: self.departure,
            revoked: const { &BTreeMap::new() },
            now: Timestamp::from_second(second).unwrap(),
        })
    }
}
