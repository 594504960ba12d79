//! What the tests of several modules and crates share.
#![allow(clippy::unwrap_used)]

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::stack::Stack;
use crate::state::{Versioned, decode};

impl Stack {
    pub fn example() -> Self {
        let iam = |resource| format!("arn:aws:iam::111122223333:{resource}");
        Self {
            name: "keywell".into(),
            partition: "aws".into(),
            account: "111122223333".into(),
            region: "eu-west-1".into(),
            control_bucket: "control".into(),
            public_bucket: "public".into(),
            base_url: "https://id.example".into(),
            manages_public_access: true,
            distribution_arn: None,
            url_suffix: "amazonaws.com".into(),
            has_mint: true,
            extra_parameter_prefix: Some("/lab".into()),
            role_boundary_arn: iam("policy/boundary"),
            rotate_role_arn: iam("role/rotate"),
            register_role_arn: iam("role/register"),
            mint_role_arn: iam("role/mint"),
        }
    }
}

pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// One of `samples`, with a few short stretches replaced by random bytes or by syntax.
pub fn mangled(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let syntax = r#"[-:,&*!|>%#?{}\[\]"'\\ \n\t0é]{0,3}"#.prop_map(String::into_bytes);
    let patch = prop_oneof![prop::collection::vec(any::<u8>(), 0..3), syntax];
    let edits = prop::collection::vec((any::<Index>(), 0..12_usize, patch), 1..4);
    (select(samples), edits).prop_map(|(mut bytes, edits)| {
        for (place, length, patch) in edits {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + length), patch);
        }
        bytes
    })
}

/// The members that an upgrade sets anew.
const UPGRADED: [&str; 2] = ["format", "settled"];

/// Checks that a stored object loads as a `T`, and that none of it is lost on the way.
pub fn assert_opens_whole<T: Versioned>(bytes: &[u8]) {
    let name = std::any::type_name::<T>();
    let loaded: T = decode(name, bytes).unwrap();
    assert_kept(&serde_json::from_slice(bytes).unwrap(), &json!(loaded), name);
    assert_eq!(json!(loaded)["format"], T::FORMAT, "{name}");
}

/// A later release may add members.
fn assert_kept(stored: &Value, loaded: &Value, path: &str) {
    match stored {
        Value::Object(members) => {
            for (name, member) in
                members.iter().filter(|(name, _)| !UPGRADED.contains(&name.as_str()))
            {
                assert_kept(member, &loaded[name], &format!("{path}/{name}"));
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                assert_kept(item, &loaded[index], &format!("{path}/{index}"));
            }
        }
        leaf => assert_eq!(leaf, loaded, "{path}"),
    }
}
