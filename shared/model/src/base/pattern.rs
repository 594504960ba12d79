//! Patterns for claims, in which `*` matches any run of characters and nothing else is special.

use wildmatch::WildMatchPattern;

pub fn matches(pattern: &str, text: &str) -> bool {
    // The crate wants a one-character wildcard too. No accepted pattern holds a NUL.
    WildMatchPattern::<'*', '\0'>::new(pattern).matches(text)
}

/// Whether everything that `narrow` matches, `wide` matches too.
pub fn covers(wide: &str, narrow: &str) -> bool {
    // Only a `*` in `wide` can match a `*` in `narrow`, and it matches whatever that stands for.
    matches(wide, narrow)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_star_is_special() {
        assert!(matches("a:*:c", "a:b:b:c"));
        assert!(!matches("a?c", "abc"));
    }

    #[test]
    fn covering_has_a_direction() {
        assert!(covers("ns:provider-*", "ns:provider-aws-*"));
        assert!(!covers("ns:provider-aws-*", "ns:provider-*"));
        assert!(!covers("ns:provider-aws", "ns:provider-*"));
    }
}
