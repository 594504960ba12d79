//! `tagOwners` in the tailnet's policy file, which is HuJSON that people have commented.

use std::collections::{BTreeMap, BTreeSet};

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use keywell_model::{Problem, Reason, Result};

pub(super) type TagOwners = BTreeMap<String, BTreeSet<String>>;

pub(super) fn tag_owners(policy: &str) -> Result<TagOwners> {
    let (_root, object) = parse(policy)?;
    let section = object.object_value(&section_name(&object));
    let Some(section) = section.and_then(|section| section.to_serde_value()) else {
        return Ok(TagOwners::new());
    };
    let owners: BTreeMap<String, Option<BTreeSet<String>>> =
        serde_json::from_value(section).map_err(|_| unreadable())?;
    Ok(owners.into_iter().map(|(tag, owners)| (tag, owners.unwrap_or_default())).collect())
}

/// The tags and owners of `wanted` that `present` lacks.
pub(super) fn missing(wanted: &TagOwners, present: &TagOwners) -> TagOwners {
    let lacking = wanted.iter().filter_map(|(tag, owners)| match present.get(tag) {
        Some(present) if owners.is_subset(present) => None,
        Some(present) => Some((tag.clone(), owners - present)),
        None => Some((tag.clone(), owners.clone())),
    });
    lacking.collect()
}

/// Adds what is missing and keeps every other byte. `None` if nothing is missing.
pub(super) fn with_owners(policy: &str, wanted: &TagOwners) -> Result<Option<String>> {
    let additions = missing(wanted, &tag_owners(policy)?);
    if additions.is_empty() {
        return Ok(None);
    }
    let (root, object) = parse(policy)?;
    let section = object.object_value_or_set(&section_name(&object));
    for (tag, owners) in additions {
        let list = section.array_value_or_set(&tag);
        for owner in owners {
            list.append(CstInputValue::String(owner));
        }
    }
    Ok(Some(root.to_string()))
}

/// The root is returned too, because its nodes only hold it weakly.
fn parse(policy: &str) -> Result<(CstRootNode, CstObject)> {
    let root = CstRootNode::parse(policy, &ParseOptions::default()).map_err(|_| unreadable())?;
    let object = root.object_value().ok_or_else(unreadable)?;
    Ok((root, object))
}

/// Tailscale reads the name in any case, and older files have `TagOwners`.
fn section_name(policy: &CstObject) -> String {
    const NAME: &str = "tagOwners";
    let mut names = policy.properties().into_iter().filter_map(|p| p.name()?.decoded_value().ok());
    names.find(|name| name.eq_ignore_ascii_case(NAME)).unwrap_or_else(|| NAME.to_owned())
}

fn unreadable() -> Problem {
    let hint = "check the policy file, or leave `tagOwners` out of the manifest";
    Problem::new(Reason::Refused, "cannot find `tagOwners` in the tailnet policy", hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted() -> TagOwners {
        serde_json::from_str(r#"{"tag:a": ["tag:m"], "tag:b": ["x\"y"]}"#).unwrap()
    }

    #[test]
    fn an_edit_only_adds() {
        let policy = "// top\n{\n\t\"TagOwners\": {\n\t\t\"tag:a\": [\"group:ops\"], // why\n\t},\n\t/* rules */ \"acls\": [],\n}\n";
        let edited = with_owners(policy, &wanted()).unwrap().unwrap();
        let mut rest = edited.chars();
        assert!(policy.chars().all(|kept| rest.any(|c| c == kept)), "{edited}");
        assert_eq!(tag_owners(&edited).unwrap()["tag:a"].len(), 2);
        assert_eq!(with_owners(&edited, &wanted()).unwrap(), None);
    }

    #[test]
    fn the_section_is_added_where_there_is_none() {
        let edited = with_owners("{}", &wanted()).unwrap().unwrap();
        assert_eq!(tag_owners(&edited).unwrap(), wanted());
    }

    #[test]
    fn an_empty_reply_is_never_posted_back() {
        assert!(with_owners("", &wanted()).is_err());
    }
}
