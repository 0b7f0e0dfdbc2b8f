//! Where a ceiling lets agents work.
//!
//! The caller chooses `${workspace}`. If a ceiling grants through it, as the preset `workspace`
//! does, the caller could otherwise have it grant anything.

use super::context::Context;
use super::document::{Text, Unit};
use super::error::Error;
use super::expand::covers;
use super::parsed::Parsed;
use super::rules::Tier;

/// The starts of the variables that a caller chooses and a ceiling can grant through.
const CALLERS: [&str; 3] = ["${workspace", "${repository", "${git_"];

impl Parsed {
    /// This policy as the ceiling, which the caller's environment and files can only narrow.
    #[must_use]
    pub fn into_ceiling(self) -> Self {
        Self { is_ceiling: true, ..self }
    }

    fn workspace_lists(&self) -> impl Iterator<Item = (&Unit, &[Text])> {
        self.units.iter().filter_map(|unit| Some((&**unit, unit.document.workspaces.as_deref()?)))
    }

    /// Whether it has the key `workspaces`, which only a ceiling acts on.
    pub fn limits_workspaces(&self) -> bool {
        self.workspace_lists().next().is_some()
    }

    /// The first rule that widens access through one of the caller's variables, with its place.
    fn callers_grant(&self) -> Option<String> {
        self.units.iter().find_map(|unit| {
            let texts = unit.document.lists.iter().flat_map(|(tier, _, texts)| {
                texts.iter().filter(move |it| it.value.starts_with('!') != (*tier == Tier::Allow))
            });
            let mut texts = texts.chain(unit.document.excepts.iter().flat_map(|(_, texts)| texts));
            let Text { value, span } =
                texts.find(|text| CALLERS.iter().any(|it| text.value.contains(it)))?;
            Some(format!("\"{value}\" at {}:{}", unit.source.label, unit.source.line(span.start)))
        })
    }

    /// What an administrator should hear about this policy as the ceiling.
    pub fn ceiling_warning(&self) -> Option<String> {
        let grant = self.callers_grant().filter(|_| !self.limits_workspaces())?;
        Some(format!(
            "the ceiling grants {grant}, and callers choose their workspace: say where it may be, \
             as in `workspaces = [\"~/src/**\"]`"
        ))
    }

    /// Whether this policy, as the ceiling, lets an agent work in that context.
    pub fn admits(&self, context: &Context) -> Result<(), Error> {
        let Some(workspace) = &context.workspace else { return Ok(()) };
        if self.ceiling_warning().is_some() && context.home.starts_with(workspace) {
            let message = format!("the workspace can't be {}", workspace.display());
            return Err(Error::new(message).help("change to a project's directory"));
        }
        let git = context.git_common_dir.as_deref().filter(|it| !it.starts_with(workspace));
        let places = [
            ("workspace", Some(&**workspace), false),
            ("repository", context.repository(), false),
            ("repository", git, true),
        ];
        for (unit, list) in self.workspace_lists() {
            for (what, directory, below) in places {
                if let Some(directory) = directory
                    && !covers(unit, list, &context.home, directory, below)?
                {
                    let list = Vec::from_iter(list.iter().map(|text| &text.value));
                    let message = format!("the {what} can't be {}", directory.display());
                    let help = format!("{} has workspaces = {list:?}", unit.source.label);
                    return Err(Error::new(message).help(help));
                }
            }
        }
        Ok(())
    }
}
