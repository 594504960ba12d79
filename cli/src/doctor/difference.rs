//! Says how two strings that should be equal differ, since the eye slides over a near miss.

use keywell_model::keys::discovery::DISCOVERY_PATH;
use keywell_model::pattern;
use url::Url;

/// Puts outside text in backticks, with anything invisible or look-alike spelled out.
pub(super) fn quote(text: &str) -> String {
    const MAX_CHARS: usize = 300;
    let visible = |c: char| match c {
        ' '..='~' => c.to_string(),
        _ => c.escape_default().to_string(),
    };
    let shown: String = text.chars().take(MAX_CHARS).map(visible).collect();
    let more = if text.chars().count() > MAX_CHARS { "…" } else { "" };
    format!("`{shown}{more}`")
}

pub(super) fn quote_all(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MAX_ITEMS: usize = 8;
    let mut quoted: Vec<_> = texts.into_iter().map(|text| quote(text.as_ref())).collect();
    if quoted.is_empty() {
        return "none".to_owned();
    }
    if quoted.len() > MAX_ITEMS {
        let more = quoted.split_off(MAX_ITEMS).len();
        quoted.push(format!("and {more} more"));
    }
    quoted.join(", ")
}

/// The candidate that is most like `text`.
pub(super) fn nearest<'a>(text: &str, candidates: &'a [String]) -> Option<&'a str> {
    let rank = |candidate: &&String| (kind(text, candidate).is_none(), distance(text, candidate));
    candidates.iter().min_by_key(rank).map(String::as_str)
}

/// The pattern that would take in a subject which is `wanted` with a generated ending.
pub(super) fn wider_pattern(wanted: &str, subject: &str) -> Option<String> {
    subject.strip_prefix(wanted)?.strip_prefix('-')?;
    Some(format!("{wanted}-*"))
}

/// A parenthesis on how `a` differs from `b`, with a leading space. Empty unless one could be
/// taken for the other.
pub(super) fn aside(a: &str, b: &str) -> String {
    let (only_a, only_b, shared) = differing_parts(a, b);
    let characters = match (only_a.is_empty(), only_b.is_empty()) {
        (true, true) => return String::new(),
        (false, true) => format!("only the first has {}", quote(&only_a)),
        (true, false) => format!("only the second has {}", quote(&only_b)),
        (false, false) => format!("{} against {}", quote(&only_a), quote(&only_b)),
    };
    let is_close = shared >= only_a.len().max(only_b.len()) || distance(a, b) <= 3;
    match kind(a, b) {
        Some(kind) => format!(" ({kind}: {characters})"),
        None if is_close => format!(" ({characters})"),
        None => String::new(),
    }
}

fn kind(a: &str, b: &str) -> Option<&'static str> {
    let same = |normal: fn(&str) -> &str| normal(a) == normal(b);
    let urls = Url::parse(a).ok().zip(Url::parse(b).ok()).filter(|(a, _)| a.has_host());
    let objects = urls.as_ref().and_then(|(a, b)| s3_object(a).zip(s3_object(b)));
    if same(str::trim) {
        Some("they differ in white space")
    } else if same(|text| text.trim_end_matches('/')) {
        Some("they differ in a trailing slash")
    } else if a.eq_ignore_ascii_case(b) {
        Some("they differ in letter case")
    } else if same(|text| text.split_once("://").map_or(text, |(_, rest)| rest)) {
        Some("they differ in the scheme")
    } else if same(|text| text.trim_end_matches(DISCOVERY_PATH).trim_end_matches('/')) {
        Some("one names the discovery document, not the issuer")
    } else if objects.is_some_and(|(a, b)| a == b) {
        Some("same bucket, different issuer")
    } else if urls.is_some_and(|(a, b)| a == b) {
        Some("same address, spelled differently")
    } else if has_github_ids(a, b) || has_github_ids(b, a) {
        Some(
            "only one has the owner's and the repository's ID, which GitHub adds for newer repositories",
        )
    } else {
        None
    }
}

/// Whether `subject` is `repo:OWNER@ID/NAME@ID…`, and without its IDs is what `other` means.
fn has_github_ids(subject: &str, other: &str) -> bool {
    let without_ids = || {
        let (owner, rest) = subject.strip_prefix("repo:")?.split_once('@')?;
        let (name, rest) = rest.split_once('/')?.1.split_once('@')?;
        let rest = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        Some(format!("repo:{owner}/{name}{rest}"))
    };
    without_ids().is_some_and(|it| pattern::matches(other, &it) || pattern::matches(&it, other))
}

/// `bucket/path`, under any of S3's styles of host name.
fn s3_object(url: &Url) -> Option<String> {
    let host = url.host_str()?.trim_end_matches(".cn").strip_suffix(".amazonaws.com")?;
    let labels: Vec<_> = host.split('.').collect();
    let service = labels.iter().rposition(|label| *label == "s3" || label.starts_with("s3-"))?;
    Some(format!("{}{}", labels[..service].join("."), url.path()).trim_matches('/').to_owned())
}

/// What is left of each once their common start and end are gone, and how much that was.
fn differing_parts(a: &str, b: &str) -> (String, String, usize) {
    let (a, b): (Vec<_>, Vec<_>) = (a.chars().collect(), b.chars().collect());
    let start = a.iter().zip(&b).take_while(|(a, b)| a == b).count();
    let (a, b) = (&a[start..], &b[start..]);
    let end = a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count();
    (a[..a.len() - end].iter().collect(), b[..b.len() - end].iter().collect(), start + end)
}

pub(super) fn distance(a: &str, b: &str) -> usize {
    // The cost is quadratic, and both strings come from outside.
    let start = |text: &str| text.chars().take(500).collect::<String>();
    strsim::levenshtein(&start(a), &start(b))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_near_miss_is_named() {
        let issuer = "https://b.s3.eu-west-1.amazonaws.com/home";
        let described = [
            "https://s3.eu-west-1.amazonaws.com/b/home",
            "https://b.s3.amazonaws.com/home",
            "https://b.s3-eu-west-1.amazonaws.com/home",
            "https://b.s3.dualstack.eu-west-1.amazonaws.com/home",
            "https://c.s3.eu-west-1.amazonaws.com/home",
            "https://b.s3.eu-west-1.amazonaws.com/home/",
            "https://b.s3.eu-west-1.amazonaws.com/home\n",
            "https://b.s3.eu-west-1.amazonaws.com/Home",
            "https://b.s3.eu-west-1.amazonaws.com/hоme",
            "https://b.s3.eu-west-1.amazonaws.com:443/home",
            "https://b.s3.eu-west-1.amazonaws.com/home/.well-known/openid-configuration",
            "http://b.s3.eu-west-1.amazonaws.com/home",
            "b.s3.eu-west-1.amazonaws.com/home",
            "https://kubernetes.default.svc",
        ]
        .map(|other| format!("{}{}", quote(other), aside(other, issuer)));
        insta::assert_snapshot!(described.join("\n"));
    }

    #[test]
    fn githubs_ids_are_named_only_where_they_are_the_difference() {
        let subject = "repo:acme@12/site@345:ref:refs/heads/main";
        for (trusted, is_named) in [
            ("repo:acme/site:ref:refs/heads/main", true),
            ("repo:acme/*", true),
            ("repo:acme/site:environment:*", false),
            ("repo:acme/shop:*", false),
        ] {
            for how in [aside(subject, trusted), aside(trusted, subject)] {
                assert_eq!(how.contains("GitHub"), is_named, "{trusted}: {how}");
            }
        }
    }

    #[test]
    fn the_same_bucket_is_nearer_than_a_similar_name() {
        let candidates = ["https://c.s3.amazonaws.com", "https://s3.eu-west-1.amazonaws.com/b"]
            .map(String::from);
        assert_eq!(nearest("https://b.s3.amazonaws.com", &candidates), Some(&*candidates[1]));
    }
}
