//! The subset construction, over ranges of bytes.

use super::dfa::{Budget, Dfa, Search, TooLarge, close_cuts};
use super::nfa::{Label, Nfa, Node, Token};
use super::numbering::Numbering;
use super::records::{Facts, Meaning};

/// Twice a node's number, plus one while inside a name that `**` is passing over.
type Position = u32;

/// The automaton over names, and the facts that its outputs index.
pub fn determinise(
    nfa: &Nfa,
    meanings: &[Meaning],
    budget: Budget,
) -> Result<(Dfa, Vec<Facts>), TooLarge> {
    let mut set = vec![2 * nfa.root];
    nfa.complete(&mut set);
    let mut search = Search::new(&set, budget)?;
    let mut facts = Numbering::default();
    let (mut moves, mut cuts, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    let mut usual_targets = Vec::new();
    let mut state = Vec::new();
    while search.take_pending(&mut state) {
        moves.clear();
        state.iter().for_each(|&position| nfa.moves(position, &mut moves));
        cuts.clear();
        cuts.extend(moves.iter().flat_map(|&(first, last, _)| [first.wrapping_sub(1), last]));
        close_cuts(&mut cuts);
        search.spend(cuts.len() * moves.len() / 8)?;
        // Most ranges lie between the bytes that patterns name, and lead where the first one does.
        let mut usual = None;
        for &byte in &cuts {
            targets.clear();
            let taken = moves.iter().filter(|&&(first, last, _)| first <= byte && byte <= last);
            targets.extend(taken.map(|&(.., target)| target));
            let target = match usual {
                Some(usual) if targets == usual_targets => usual,
                _ => {
                    set.clone_from(&targets);
                    search.spend(nfa.complete(&mut set))?;
                    search.number(&set)?
                }
            };
            if usual.is_none() {
                usual = Some(target);
                usual_targets.clone_from(&targets);
            }
            search.dfa.push_edge(byte, target);
        }
        search.dfa.finish_state(facts.number(nfa.facts(&state, meanings)));
    }
    Ok((search.dfa, facts.values))
}

impl Nfa {
    fn node(&self, position: Position) -> &Node {
        &self.nodes[position as usize / 2]
    }

    /// Adds each range of bytes that leads on from `position`, with where it leads.
    fn moves(&self, position: Position, moves: &mut Vec<(u8, u8, Position)>) {
        let node = self.node(position);
        let over = |set: u32, to| self.sets[set as usize].iter().map(move |&(a, b)| (a, b, to));
        match node.role {
            Some(Token::Repeat(set)) => moves.extend(over(set, position)),
            Some(Token::AcceptRest(_)) => moves.push((0, u8::MAX, position)),
            Some(Token::Directories) => {
                let (between, inside) = (position & !1, position | 1);
                moves.extend([(0, b'/' - 1, inside), (b'/' + 1, u8::MAX, inside)]);
                moves.push((b'/', b'/', between));
            }
            _ => {}
        }
        if position & 1 == 1 {
            return;
        }
        for &(token, child) in &node.edges {
            match token {
                Token::Byte(byte) => moves.push((byte, byte, 2 * child)),
                Token::Set(set) => moves.extend(over(set, 2 * child)),
                _ => {}
            }
        }
    }

    /// Adds what is reached without a byte, and drops what can no longer change the outcome.
    /// Returns how many positions it looked at.
    fn complete(&self, set: &mut Vec<Position>) -> usize {
        let mut settled: Vec<Label> = Vec::new();
        let mut seen = 0;
        while let Some(&position) = set.get(seen) {
            seen += 1;
            let node = self.node(position);
            if position & 1 == 0 {
                set.extend(node.free.iter().map(|child| 2 * child));
            }
            if let Some(Token::AcceptRest(label)) = node.role {
                settled.push(label);
            }
        }
        settled.sort_unstable();
        let is_settled = |label: Label| settled.binary_search(&label).is_ok();
        set.retain(|&position| {
            let node = self.node(position);
            let Some(label) = node.sole_label else { return true };
            let excepted = label & 1 == 0 && is_settled(label + 1);
            !excepted && (node.role == Some(Token::AcceptRest(label)) || !is_settled(label))
        });
        set.sort_unstable();
        set.dedup();
        seen
    }

    fn facts(&self, set: &[Position], meanings: &[Meaning]) -> Facts {
        let accepted = |&position: &Position| match self.node(position).role {
            Some(Token::Accept(label) | Token::AcceptRest(label)) => Some(label),
            _ => None,
        };
        let mut labels: Vec<Label> = set.iter().filter_map(accepted).collect();
        labels.sort_unstable();
        let mut facts = Facts::default();
        for &label in &labels {
            if label & 1 == 0 && labels.binary_search(&(label + 1)).is_err() {
                facts.note(meanings[label as usize / 2]);
            }
        }
        facts
    }
}
