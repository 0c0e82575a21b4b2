//! Cuts input into lines. Invariant: a line is its bytes as they are, without
//! a leading byte-order mark or its LF or CRLF, and memory is bounded by the longest line allowed.

use std::io::{self, Read};

use bytes::{Buf, Bytes, BytesMut};

const BLOCK_BYTES: usize = 256 << 10;
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug)]
pub enum LineError {
    TooLong,
    /// UTF-16 or UTF-32, whose line feeds are not single bytes.
    Wide(&'static str),
    /// The input's only line breaks are carriage returns.
    BareCarriageReturns,
    Read(io::Error),
}

pub struct Lines<R> {
    input: R,
    max_line_bytes: usize,
    block: Box<[u8]>,
    buffer: BytesMut,
    /// How much of the buffer is known to hold no line feed.
    searched_bytes: usize,
    is_first: bool,
    at_end: bool,
    /// How much input the lines so far have taken.
    pub position_bytes: u64,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R, max_line_bytes: usize) -> Self {
        Self {
            input,
            max_line_bytes,
            block: vec![0; BLOCK_BYTES].into(),
            buffer: BytesMut::new(),
            searched_bytes: 0,
            is_first: true,
            at_end: false,
            position_bytes: 0,
        }
    }

    /// The next line that has been read already. Never waits.
    pub fn next_buffered(&mut self) -> Result<Option<Bytes>, LineError> {
        let feed = memchr::memchr(b'\n', &self.buffer[self.searched_bytes..]);
        let taken_bytes = match feed {
            Some(at) => self.searched_bytes + at + 1,
            None if self.at_end && !self.buffer.is_empty() => self.buffer.len(),
            None if self.buffer.len() > self.max_line_bytes + UTF8_BOM.len() + 1 => {
                self.buffer.len()
            }
            None => {
                self.searched_bytes = self.buffer.len();
                return Ok(None);
            }
        };
        let mut line = self.buffer.split_to(taken_bytes).freeze();
        self.searched_bytes = 0;
        self.position_bytes += taken_bytes as u64;
        if std::mem::take(&mut self.is_first) {
            check_first(&line)?;
            if line.starts_with(UTF8_BOM) {
                line.advance(UTF8_BOM.len());
            }
        }
        let ending = [&b"\r\n"[..], b"\n"].into_iter().find(|ending| line.ends_with(ending));
        line.truncate(line.len() - ending.map_or(0, <[u8]>::len));
        if line.len() > self.max_line_bytes { Err(LineError::TooLong) } else { Ok(Some(line)) }
    }

    /// Waits for more input. Returns false if there will be no more lines.
    pub fn fill(&mut self) -> Result<bool, LineError> {
        if self.at_end {
            return Ok(false);
        }
        match self.input.read(&mut self.block) {
            Ok(0) => self.at_end = true,
            Ok(read_bytes) => self.buffer.extend_from_slice(&self.block[..read_bytes]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(LineError::Read(error)),
        }
        Ok(true)
    }
}

/// Recognises text that cutting at line feeds would mangle.
fn check_first(line: &[u8]) -> Result<(), LineError> {
    let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    let alternates = |text: usize| {
        let pairs = line.as_chunks::<2>().0;
        pairs.len() >= 3 && pairs.iter().take(8).all(|it| is_text(&it[text]) && it[1 - text] == 0)
    };
    Err(match line {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => LineError::Wide("UTF-32"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => LineError::Wide("UTF-16"),
        _ if alternates(0) => LineError::Wide("UTF-16LE"),
        _ if alternates(1) => LineError::Wide("UTF-16BE"),
        [start @ .., last] if *last != b'\n' && start.contains(&b'\r') => {
            LineError::BareCarriageReturns
        }
        _ => return Ok(()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives one byte at a time.
    struct Trickle<'a>(&'a [u8]);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(&mut buffer[..1])
        }
    }

    fn split(input: impl Read) -> Result<Vec<Bytes>, LineError> {
        let mut lines = Lines::new(input, 12);
        let mut all = Vec::new();
        while lines.fill()? {
            while let Some(line) = lines.next_buffered()? {
                all.push(line);
            }
        }
        Ok(all)
    }

    #[test]
    fn lines_are_the_same_however_the_input_arrives() {
        let input = b"\xef\xbb\xbftwelve bytes\r\n\r\n\n a\rb \n\xff\0\n\xef\xbb\xbflast";
        let expected: [&[u8]; 6] =
            [b"twelve bytes", b"", b"", b" a\rb ", b"\xff\0", b"\xef\xbb\xbflast"];
        assert_eq!(split(&input[..]).unwrap(), expected);
        assert_eq!(split(Trickle(input)).unwrap(), expected);
        assert!(split(&b""[..]).unwrap().is_empty());
    }

    #[test]
    fn a_long_line_is_an_error_even_if_it_never_ends() {
        assert!(matches!(split(&b"thirteen byte\n"[..]), Err(LineError::TooLong)));
        assert!(matches!(split(io::repeat(b'x')), Err(LineError::TooLong)));
    }

    #[test]
    fn text_with_other_line_breaks_is_an_error() {
        for (input, encoding) in [
            (&b"\xff\xfea\0\n\0"[..], "UTF-16"),
            (b"\xfe\xff\0a\0\n", "UTF-16"),
            (b"a\0b\0c\0\n\0", "UTF-16LE"),
            (b"\0a\0b\0c\0\n", "UTF-16BE"),
            (b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
        ] {
            assert!(matches!(split(input), Err(LineError::Wide(found)) if found == encoding));
        }
        assert!(matches!(split(&b"a\rb\r"[..]), Err(LineError::BareCarriageReturns)));
    }
}
