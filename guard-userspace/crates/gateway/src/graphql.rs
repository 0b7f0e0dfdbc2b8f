//! Tells a GraphQL request that only reads from one that changes something.

use graphql_parser::query::{Definition, OperationDefinition, Selection, parse_query};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::limits::MUTATIONS;

/// A server might take any other field for the document, or for the name of a stored one.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    query: String,
    #[serde(rename = "variables")]
    _variables: Option<IgnoredAny>,
    #[serde(rename = "operationName")]
    _operation: Option<IgnoredAny>,
}

/// The names of all its mutations. `None` if they can't be told.
pub fn mutations(body: &[u8]) -> Option<Vec<String>> {
    // serde would read an array as the fields in order.
    let Request { query, .. } =
        serde_json::from_slice(body).ok().filter(|_| body.trim_ascii_start().starts_with(b"{"))?;
    // No server finds a mutation without this word, however else its parser differs.
    if !query.contains("mutation") {
        return Some(Vec::new());
    }
    // Parsers differ on where a comment or a block string ends.
    let is_plain = !query.contains(['#', '\\']) && !query.contains("\"\"\"");
    let mut names = Vec::new();
    for definition in parse_query::<&str>(&query).ok().filter(|_| is_plain)?.definitions {
        let Definition::Operation(OperationDefinition::Mutation(mutation)) = definition else {
            continue;
        };
        for selection in mutation.selection_set.items {
            let Selection::Field(field) = selection else { return None };
            names.push(Some(field.name.to_owned()).filter(|it| it.len() <= 128)?);
        }
    }
    (names.len() <= MUTATIONS).then_some(names)
}
