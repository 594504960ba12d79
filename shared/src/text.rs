//! Text files, as editors and shells on any system save them.

/// Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and ends lines with `\n`.
///
/// Bytes of any other encoding become U+FFFD. That is harmless in a comment, so it is for the
/// caller to refuse them where they matter.
pub fn decode(bytes: &[u8]) -> String {
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [1..=0x7f, 0, 0, 0, ..] => utf32(bytes, u32::from_le_bytes),
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, 1..=0x7f, ..] => utf32(bytes, u32::from_be_bytes),
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // Joined files have byte order marks inside, and a twice converted file has `\r\r\n`.
    text.trim_end_matches(['\0', DOS_END_OF_FILE])
        .replace('\u{feff}', "")
        .replace("\r\r\n", "\n")
        .replace("\r\n", "\n")
        .replace('\r', "\n")
}

/// Like [`decode`], and without the invisible characters that a paste from a web page brings.
pub(crate) fn decode_pasted(bytes: &[u8]) -> String {
    const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];
    const ZERO_WIDTH_SPACES: [char; 2] = ['\u{200b}', '\u{2060}'];
    decode(bytes).replace(NO_BREAK_SPACES, " ").replace(ZERO_WIDTH_SPACES, "")
}

/// The number, from 1, of the line that holds the byte at `offset`.
pub(crate) fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

const DOS_END_OF_FILE: char = '\x1a';

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units = bytes.as_chunks().0.iter().copied().map(unit);
    char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> String {
    let units = bytes.as_chunks().0.iter().copied().map(unit);
    units.map(|unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// What the readers' property tests share.
#[cfg(test)]
pub(crate) mod testing {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    pub(crate) fn seeded(cases: u32) -> ProptestConfig {
        let rng_seed = RngSeed::Fixed(1);
        ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
    }

    /// One of `samples`, with a few short stretches replaced by random bytes or by syntax.
    pub(crate) fn mangled(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unicode_encoding_gives_the_same_text() {
        for saved in ["a: é🔑\r\nb\rc\n", "\u{feff}a: é🔑\nb\r\r\nc\n\x1a"] {
            let code_points = || saved.chars().map(u32::from);
            for bytes in [
                saved.as_bytes().to_vec(),
                saved.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                saved.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                code_points().flat_map(u32::to_le_bytes).collect(),
                code_points().flat_map(u32::to_be_bytes).collect(),
            ] {
                assert_eq!(decode(&bytes), "a: é🔑\nb\nc\n", "{bytes:?}");
            }
        }
    }

    #[test]
    fn a_legacy_encoding_is_marked_and_not_guessed() {
        assert_eq!(decode(b"caf\xe9"), "caf\u{fffd}");
    }
}
