//! Short hashes and random IDs, in hex.

use aws_lc_rs::digest::{SHA256, digest};

/// Cuts a long name to `max_len`, ending it with a hash so that different names stay different.
pub fn shorten(name: &str, max_len: usize) -> String {
    const HASH_LEN: usize = 8;
    if name.len() <= max_len {
        return name.to_owned();
    }
    let head: String = name.chars().take(max_len - HASH_LEN - 1).collect();
    format!("{head}-{}", short_hash(name, HASH_LEN))
}

/// The first `digits` hex digits of the SHA-256 of `text`.
pub fn short_hash(text: &str, digits: usize) -> String {
    hex::encode(digest(&SHA256, text.as_bytes())).chars().take(digits).collect()
}

pub fn random_id() -> String {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes).expect("the kernel gives random bytes");
    hex::encode(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_stay_apart() {
        let [a, b] = ["a", "b"].map(|end| shorten(&format!("{}{end}", "x".repeat(70)), 64));
        assert_eq!((a.len(), b.len()), (64, 64));
        assert_ne!(a, b);
    }
}
