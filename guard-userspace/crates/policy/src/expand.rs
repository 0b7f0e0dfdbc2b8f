//! From one file's lists to patterns, with variables and braces expanded.

use std::mem::discriminant;
use std::path::Path;
use std::sync::Arc;

use super::allowance::Allowance;
use super::context::Context;
use super::document::{Text, Unit};
use super::error::Error;
use super::pattern::{Matcher, Variables, names_of};
use super::rules::{Key, List, Rule, Tier};

/// The lists of one file, with variables and braces expanded.
pub(super) fn expand(
    unit: &Unit,
    variables: Variables<'_>,
    allowance: &mut Allowance,
) -> Result<Vec<List>, Error> {
    let Unit { source, document, .. } = unit;
    let mut lists = Vec::new();
    for &(tier, key, ref texts) in &document.lists {
        let mut list = List::new(tier, key, source.label.clone());
        let mut exception_spans = Vec::new();
        for text in texts {
            let exception = text.value.strip_prefix('!');
            let any = Matcher::parse(key, exception.unwrap_or(&text.value), variables)
                .and_then(|any| allowance.spend(&any).map(|()| any))
                .map_err(|error| error.at(source.place(&text.span)))?;
            if any.contains(&Matcher::Own) && (tier != Tier::Allow || exception.is_some()) {
                let error = Error::new("`self` can only be allowed")
                    .help("name the ports or sockets instead, as in \"localhost:8080\"");
                return Err(error.at(source.place(&text.span)));
            }
            let line = source.line(text.span.start);
            let rule = Arc::new(Rule::new(text.value.clone(), line, any));
            if exception.is_some() {
                list.exceptions.push(rule);
                exception_spans.push(&text.span);
            } else {
                list.rules.push(rule);
            }
        }
        // Only with placeholders does every variable have a value.
        if let (Variables::Placeholders, Some(index)) = (variables, idle_exception(&list)) {
            let error = Error::new("this exception has no rule to take anything out of")
                .help("`!` acts on rules of its kind in the same list and file; or use [deny], or [except]");
            return Err(error.at(source.place(exception_spans[index])));
        }
        lists.push(list);
    }
    Ok(lists)
}

/// A file's `[except]`: for each key, a deny list that has only exceptions.
pub(super) fn expand_excepts(
    Unit { source, document, .. }: &Unit,
    variables: Variables<'_>,
    allowance: &mut Allowance,
) -> Result<Vec<List>, Error> {
    let mut lists = Vec::new();
    for (key, texts) in &document.excepts {
        let mut list = List::new(Tier::Deny, *key, source.label.clone());
        for Text { value, span } in texts {
            let any = match value.as_str() {
                "self" if *key == Key::Connect => Err(Error::new("`self` can only be allowed")),
                _ if value.starts_with('!') => Err(Error::new("[except] takes no `!`")
                    .help("each of its patterns is an exception already")),
                _ => Matcher::parse(*key, value, variables),
            };
            let any = any.and_then(|any| allowance.spend(&any).map(|()| any));
            let any = any.map_err(|error| error.at(source.place(span)))?;
            list.exceptions.push(Rule::new(value.clone(), source.line(span.start), any).into());
        }
        lists.push(list);
    }
    Ok(lists)
}

fn idle_exception(list: &List) -> Option<usize> {
    let kinds: std::collections::HashSet<_> = list.matchers().map(discriminant).collect();
    let acts = |rule: &Rule| rule.any.iter().any(|matcher| kinds.contains(&discriminant(matcher)));
    list.exceptions.iter().position(|rule| !acts(rule))
}

/// Whether a file's `workspaces` take in `directory`. With `below`, what lies in a match counts too.
pub(super) fn covers(
    unit: &Unit,
    list: &[Text],
    home: &Path,
    directory: &Path,
    below: bool,
) -> Result<bool, Error> {
    let context = Context { home: home.to_owned(), ..Context::default() };
    let (mut listed, mut excepted) = (false, false);
    for text in list {
        let exception = text.value.strip_prefix('!');
        let any = match text.value.contains("${") {
            true => Err(Error::new("`workspaces` takes no variable but `~`")),
            false => {
                Matcher::parse(Key::Read, exception.unwrap_or(&text.value), Variables::Of(&context))
            }
        };
        let any = any.map_err(|error| error.at(unit.source.place(&text.span)))?;
        let exactly = !below && exception.is_none();
        let matches = |matcher: &Matcher| matches!(matcher, Matcher::Path(glob) if glob.matches(&names_of(directory), true, exactly));
        *if exception.is_some() { &mut excepted } else { &mut listed } |= any.iter().any(matches);
    }
    Ok(listed && !excepted)
}

/// Checks the syntax of a file's `workspaces`.
pub(super) fn check_workspaces(unit: &Unit) -> Result<(), Error> {
    let (list, anywhere) = (unit.document.workspaces.as_deref(), Path::new("/home"));
    covers(unit, list.unwrap_or_default(), anywhere, anywhere, false).map(drop)
}
