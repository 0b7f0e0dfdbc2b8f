//! Reads the `[credentials]` of a file.

use crate::credentials::{Credential, SecretSource};
use crate::document::{CredentialText, Text, Unit};
use crate::error::Error;
use crate::keys::Key;
use crate::pattern::{Matcher, Site, expand_braces};
use crate::rules::Derived;
use crate::substitute::Substitution;

fn source(it: &CredentialText, substitution: Substitution) -> Result<SecretSource, Error> {
    if let Some(command) = it.source("command:").filter(|it| !it.value.is_empty()) {
        return Ok(SecretSource::Command(command.value));
    }
    let path =
        it.source("file:").map(|it| Matcher::parse(Key::Read, &it.value, substitution.variables));
    match (&it.from, path.transpose()?.as_deref()) {
        (None, _) => Ok(SecretSource::Variable),
        (_, Some([Matcher::Path(glob)])) if glob.is_literal() => {
            Ok(SecretSource::File(glob.literal_part()))
        }
        _ => Err(Error::new("`from` names one command or one file")
            .help("write it like \"command:gh auth token\" or \"file:~/.config/app/token\"")),
    }
}

/// Each with the files of settings that name it.
fn sites(text: &str, substitution: Substitution) -> Result<Vec<(Site, Vec<String>)>, Error> {
    let mut sites = Vec::new();
    for variant in substitution.variants(Key::Request, text, true)? {
        for text in expand_braces(&variant.text)? {
            match Site::of_url(&text) {
                Ok((site, "" | "/")) => sites.push(match &variant.derived {
                    Some(Derived::Found(sources)) => (site, sources.clone()),
                    _ => (site, Vec::new()),
                }),
                _ if variant.derived.is_some() => {}
                other => {
                    other?;
                    return Err(Error::new("`hosts` takes no path")
                        .help("limit paths with `request` rules"));
                }
            }
        }
    }
    Ok(sites)
}

/// Adds a file's credentials to those of the files that it extends.
pub(crate) fn add(
    all: &mut Vec<Credential>,
    Unit { source: file, document, .. }: &Unit,
    substitution: Substitution,
) -> Result<(), Error> {
    for it in &document.credentials {
        let at = |text: &Text, error: Error| error.at(file.place(&text.span));
        let variable = it.variable.value.clone();
        if !variable.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_') || variable.is_empty()
        {
            return Err(at(&it.variable, Error::new("this is not the name of a variable")));
        }
        if it.hosts.is_empty() {
            let error = Error::new("a credential needs its hosts");
            return Err(at(&it.variable, error.help("write `hosts = [\"api.example.com\"]`")));
        }
        let from = source(it, substitution)
            .map_err(|error| at(it.from.as_ref().unwrap_or(&it.variable), error))?;
        let hosts = it
            .hosts
            .iter()
            .map(|host| sites(&host.value, substitution).map_err(|error| at(host, error)));
        let unvetted = hosts.collect::<Result<Vec<_>, _>>()?.concat();
        let earlier = all.extract_if(.., |old| old.variable == variable).flat_map(|old| old.files);
        let files = earlier.chain([file.label.clone()]).collect();
        let (sites, is_private) = (Vec::new(), it.is_private);
        all.push(Credential { variable, from, sites, unvetted, is_private, files });
    }
    Ok(())
}
