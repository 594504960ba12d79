//! Text files, as editors and shells on any system save them.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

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
pub fn decode_pasted(bytes: &[u8]) -> String {
    const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];
    const ZERO_WIDTH_SPACES: [char; 2] = ['\u{200b}', '\u{2060}'];
    decode(bytes).replace(NO_BREAK_SPACES, " ").replace(ZERO_WIDTH_SPACES, "")
}

/// The number, from 1, of the line that holds the byte at `offset`.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// Makes outside text safe for one line of a log or a terminal.
pub fn one_line(text: &str, max_chars: usize) -> String {
    let mut chars = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut line: String = chars.by_ref().take(max_chars).collect();
    if chars.next().is_some() {
        line.push('…');
    }
    line
}

/// Lists items with commas between them.
pub fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Decodes either alphabet of base64, padded or not, with whitespace anywhere.
pub fn base64(text: &str) -> Option<Vec<u8>> {
    let digits = text.split_whitespace().collect::<String>().replace('-', "+").replace('_', "/");
    BASE64_STANDARD_NO_PAD.decode(digits.trim_end_matches('=')).ok()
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
