//! Telling whether a file holds a secret key, even one that can no longer be read.
//!
//! A yes deletes the upload and raises an alarm, so each sign is one that no public file has.

use serde_json::Value;

use super::pem;
use crate::text;

/// The members of a JWK that are secret (RFC 7518, section 6).
const SECRET_MEMBERS: [&str; 7] = ["d", "p", "q", "dp", "dq", "qi", "k"];

/// Whether `bytes` hold a private or symmetric key: whole or cut, plain, encrypted or in base64.
pub fn holds_private_material(bytes: &[u8]) -> bool {
    // A Kubernetes Secret with a Talos configuration in it wraps a PEM in base64 twice.
    holds(bytes, 3)
}

fn holds(bytes: &[u8], unwrappings: u8) -> bool {
    begins_private_der(bytes)
        || text_holds(&text::decode(bytes), unwrappings)
        || (bytes.contains(&0) && text_holds(&without_nuls(bytes), unwrappings))
}

/// The ASCII in UTF-16 or UTF-32 of either byte order, from whichever byte on.
fn without_nuls(bytes: &[u8]) -> String {
    // A byte order mark turns into spaces, and so cannot choose the encoding.
    let ascii = bytes.iter().filter(|&&byte| byte != 0);
    let ascii = ascii.map(|&byte| if byte.is_ascii() { byte } else { b' ' });
    text::decode(&Vec::from_iter(ascii))
}

fn text_holds(text: &str, unwrappings: u8) -> bool {
    if serde_json::from_str(text).is_ok_and(|json| has_secret_jwk(&json)) {
        return true;
    }
    let text = pem::unescape(text);
    let wraps_one = |run: &str| unwrapped(run).is_some_and(|inner| holds(&inner, unwrappings - 1));
    has_private_header(&text)
        || has_secret_member(&text)
        || (unwrappings > 0 && base64_runs(&text).any(wraps_one))
}

/// Looks at the first fields only, so that a key that is cut short is still known.
fn begins_private_der(bytes: &[u8]) -> bool {
    /// The object identifier 1.2.840.113549.1, under which PKCS numbers its structures.
    const PKCS: [u8; 7] = [0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01];
    let names_pkcs = |field: &[u8], numbers: &[u8]| match sequence_content(field) {
        Some([6, _, oid @ ..]) => {
            oid.strip_prefix(&PKCS).and_then(<[u8]>::first).is_some_and(|n| numbers.contains(n))
        }
        _ => false,
    };
    match sequence_content(bytes) {
        // PKCS #1: a version and a modulus. PKCS #8: a version and an algorithm.
        Some([2, 1, 0 | 1, 2, 0x41..=0x82, ..] | [2, 1, 0 | 1, 0x30, _, 6, ..]) => true,
        // SEC 1: a version and a scalar.
        Some([2, 1, 1, 4, 28..=66, ..]) => true,
        // PKCS #12: a version and PKCS #7 content.
        Some([2, 1, 3, content @ ..]) => names_pkcs(content, &[7]),
        // Encrypted PKCS #8: a password scheme from PKCS #5 or #12.
        Some(content) => names_pkcs(content, &[5, 12]),
        None => false,
    }
}

fn sequence_content(der: &[u8]) -> Option<&[u8]> {
    match der {
        [0x30, 0..=0x80, content @ ..]
        | [0x30, 0x81, _, content @ ..]
        | [0x30, 0x82, _, _, content @ ..] => Some(content),
        _ => None,
    }
}

fn has_secret_jwk(json: &Value) -> bool {
    // Some libraries write every member of a public key, the secret ones as null.
    let is_set = |member: &&str| json[member].as_str().is_some_and(|value| !value.is_empty());
    match json {
        Value::Object(members) => {
            (members.contains_key("kty") && SECRET_MEMBERS.iter().any(is_set))
                || members.values().any(has_secret_jwk)
        }
        Value::Array(items) => items.iter().any(has_secret_jwk),
        _ => false,
    }
}

fn has_private_header(text: &str) -> bool {
    const OTHER_FORMATS: [&str; 5] = [
        "openssh-key-v1\0",
        "PuTTY-User-Key-File-",
        "AGE-SECRET-KEY-1",
        "Private-Key: (",
        "<InverseQ>",
    ];
    // Dashes are not looked for, since word processors replace them.
    let ends_a_marker = |(start, _): (usize, &str)| {
        let words = text[..start].rsplit(|c: char| !c.is_ascii_alphanumeric());
        words.take(4).any(|word| word == "BEGIN" || word == "END")
    };
    text.match_indices("PRIVATE KEY").any(ends_a_marker)
        || OTHER_FORMATS.iter().any(|header| text.contains(header))
}

/// Finds `d: <long number>` in a JWK that is cut, quoted again, or rewritten as YAML.
fn has_secret_member(text: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    // Read byte by byte, UTF-16's typographic quotes are 0x1c and 0x1d, each beside a space.
    let is_quote = |c: char| "\"'\\“”\x1c\x1d".contains(c);
    let is_filler = |c: char| is_quote(c) || c.is_whitespace();
    let has_key_type = text.contains("kty");
    text.match_indices(':').any(|(colon, _)| {
        let (before, after) = (&text[..colon], &text[colon + 1..]);
        let name = before.trim_end_matches(is_filler).rsplit(|c| !is_digit(c)).next();
        let value = after.trim_start_matches(is_filler).chars().take_while(|&c| is_digit(c));
        name.is_some_and(|name| SECRET_MEMBERS.contains(&name))
            && (has_key_type || before.trim_end().ends_with(is_quote))
            && value.take(20).count() == 20
    })
}

/// Every long word of base64, and every paragraph of such words.
fn base64_runs(text: &str) -> impl Iterator<Item = &str> {
    const SHORTEST: usize = 16;
    let is_digit = |c: char| c.is_ascii_alphanumeric() || c == '+' || c == '/';
    let words = text.split(move |c| !is_digit(c));
    let paragraphs = text.split(move |c: char| !is_digit(c) && !c.is_whitespace()).map(str::trim);
    let paragraphs = paragraphs.filter(|paragraph| paragraph.contains('\n'));
    words.chain(paragraphs).filter(|run| run.len() >= SHORTEST)
}

/// Decodes as much of a run as makes whole bytes.
fn unwrapped(run: &str) -> Option<Vec<u8>> {
    let digits: String = run.split_whitespace().collect();
    text::base64(digits.get(..digits.len() / 4 * 4)?)
}
