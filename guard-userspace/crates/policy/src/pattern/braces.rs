//! Expands `{a,b}`.

use crate::error::Error;
use crate::limits::MAX_ALTERNATIVES;

/// Every pattern that `text` stands for, in order. Braces without a comma stay as they are.
pub fn expand(text: &str) -> Result<Vec<String>, Error> {
    let mut done = Vec::new();
    let mut pending = vec![text.to_owned()];
    while let Some(text) = pending.pop() {
        let Some(marks) = first_group(&text) else {
            done.push(text);
            continue;
        };
        if done.len() + pending.len() + marks.len() - 1 > MAX_ALTERNATIVES {
            let message = format!("the braces stand for more than {MAX_ALTERNATIVES} patterns");
            return Err(Error::new(message).help("use `*`, `?` or `[a-z]` for some of them"));
        }
        let (head, tail) = (&text[..marks[0]], &text[marks[marks.len() - 1] + 1..]);
        for pair in marks.windows(2).rev() {
            pending.push([head, &text[pair[0] + 1..pair[1]], tail].concat());
        }
    }
    Ok(done)
}

/// The offsets of the `{`, the commas and the `}` of the leftmost group.
fn first_group(text: &str) -> Option<Vec<usize>> {
    let mut open: Vec<Vec<usize>> = Vec::new();
    let mut first: Option<Vec<usize>> = None;
    let mut bytes = text.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'{' => open.push(vec![at]),
            b',' => open.last_mut().into_iter().for_each(|marks| marks.push(at)),
            b'}' => {
                let Some(mut marks) = open.pop().filter(|marks| marks.len() > 1) else { continue };
                marks.push(at);
                if first.as_ref().is_none_or(|first| marks[0] < first[0]) {
                    first = Some(marks);
                }
            }
            _ => {}
        }
    }
    first
}
