//! Programs that run code given as an argument. OpenClaw's two checks each have their own idea.

const COMMON: &str = "awk bun deno gawk gsed lua mawk nawk node nodejs perl php pypy python \
    python2 python3 ruby sed";
const ONLY_ALLOWLIST: &str = "clj clojure elixir erl expect find gdb ghc ghci gmake groovy guile \
    iex julia make osascript perl6 pypy3 r raku rscript scala scala-cli werl xargs";
const ONLY_SAFE_BIN: &str =
    "ash bash busybox cmd cscript dash fish ksh powershell pwsh sh toybox wscript zsh";
const VERSIONED_SAFE_BIN: &str = "node perl php python ruby";

fn listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|entry| entry == name)
}

fn base_name(path: &str) -> String {
    let name = path.trim().rsplit(['/', '\\']).next().unwrap_or_default().to_lowercase();
    match name.rsplit_once('.') {
        Some((stem, "exe" | "cmd" | "bat" | "com")) => stem.to_owned(),
        _ => name,
    }
}

fn without_version(name: &str) -> &str {
    name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
}

pub fn in_allowlist(pattern: &str) -> bool {
    let name = base_name(pattern).replace(['*', '?', '[', ']', '{', '}', '(', ')'], "");
    let name = name.trim_end_matches(['.', '-']);
    let stem = without_version(name).trim_end_matches('-');
    let known = |name| listed(COMMON, name) || listed(ONLY_ALLOWLIST, name);
    known(name) || stem.len() > 1 && known(stem)
}

pub fn in_safe_bins(program: &str) -> bool {
    let name = base_name(program);
    listed(COMMON, &name)
        || listed(ONLY_SAFE_BIN, &name)
        || listed(VERSIONED_SAFE_BIN, without_version(&name)) && name.matches('.').count() < 2
}
