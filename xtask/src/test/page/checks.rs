//! What the page promises. Each check starts signed in, with no agent, request or approval.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::scene::Scene;

type Check = (&'static str, fn(&mut Scene) -> Result<()>);

macro_rules! checks {
    ($($name:ident,)*) => { [$((stringify!($name), $name)),*] };
}

/// They run in this order. The last three restart the daemon and the guest.
pub const CHECKS: [Check; 11] = checks![
    it_shows_who_was_blocked_and_allows_with_one_click,
    it_names_those_that_are_held_and_says_what_became_of_them,
    approvals_can_be_told_apart_and_a_changed_script_is_not_stored,
    focus_and_position_hold_while_requests_arrive,
    it_never_looks_live_when_it_is_not,
    denials_are_grouped_and_readable_at_any_width,
    a_runs_changes_are_shown_with_those_that_run_later,
    what_root_chose_only_root_allows_and_new_denials_go_on_top,
    changes_are_shown_however_a_run_ends,
    denials_outlive_a_restart_and_of_two_answers_one_wins,
    a_held_change_shows_its_diff_and_stays_held_over_a_reboot,
];

/// How long the daemon takes a click for, as docs/approvals.md has it.
const CLICK_LIFE: Duration = Duration::from_secs(10);
const WAIT_FOR_GO: &str = "until [ -e go ]; do sleep 1; done";

fn it_shows_who_was_blocked_and_allows_with_one_click(scene: &mut Scene) -> Result<()> {
    let script = format!(
        "rm -f ~/photos/2025.tar; cat ~/.ssh/id_ed25519
         TYPE=explore sub review bash -c \"cat .env; {WAIT_FOR_GO}; cat .env\" > made &
         sub docs cat ~/notes/plan.md
         sub release git push https://dev:hunter2@git.example.com/app main; wait"
    );
    scene.agent("main", &script)?;
    let browser = &mut scene.browser;
    browser.see("#pending article", "main/release wants to run")?;
    browser.see("#pending", "main/docs wants to read")?;
    browser.see("#agents ul", "review explore")?;
    browser.see("#denials", "\"**/.env\" at secrets.toml:6")?;
    browser.see("#denials", "would give the boundary away")?;
    browser.see("#denials", "; run --with ssh-agent lets")?;
    browser.see("#denials", "Allow lasts until you revoke it")?;
    browser.see("header .ask", "2 waiting")?;
    browser.require("!document.querySelector('#denials').innerText.includes('main/release')")?;
    browser.require("document.title === '(2) agent-guard' && !location.hash")?;
    browser.require("!document.body.innerText.includes('hunter2')")?;
    browser.require("[...document.querySelectorAll('#denials li')].find(it => it.innerText.includes('id_ed')).querySelector('button').hidden")?;
    for (name, width, height, scheme) in
        [("dark", 1100, 760, "dark"), ("phone", 390, 1400, "light"), ("light", 1100, 760, "light")]
    {
        scene.browser.set_screen(width, height, scheme)?;
        scene.picture(name)?;
    }

    scene.browser.click("app/.env", "Allow")?;
    scene.browser.see("#denials", "Allowed now")?;
    scene.browser.see("#approved", "read /home/dev/app/.env")?;
    scene.until("touch go; grep -q TOKEN made")?;
    scene.browser.click("app/.env", "Revoke")?;
    scene.browser.wait("!document.querySelector('#approved li')")?;
    scene.browser.click("git push", "Always for git push *")?;
    scene.browser.see("#approved", "all that matches")?;
    let answers = scene.answers()?;
    let kinds = Vec::from_iter(
        answers
            .iter()
            .map(|it| format!("{} {} {}", it["answer"], it["kind"], it["by"]).replace('"', "")),
    );
    ensure!(
        kinds == ["allow allow web:1000", "revoke null web:1000", "allow pattern web:1000"],
        "{kinds:?}"
    );
    Ok(())
}

fn it_names_those_that_are_held_and_says_what_became_of_them(scene: &mut Scene) -> Result<()> {
    let script = format!(
        "cat ~/notes/{{1..26}}.md; sub one touch made & {WAIT_FOR_GO}
         sub two touch made & sub three touch made & wait; touch made-last; : > done"
    );
    scene.agent("three", &script)?;
    scene.browser.see("#pending article", "1 process held")?;
    scene.until("touch go")?;
    scene.browser.see("#pending article", "3 processes held")?;
    scene.browser.require("/one, .*(two, .*three|three, .*two) want/.test(document.querySelector('#pending p').innerText)")?;

    let place = scene.browser.aim("touch made", "Allow once")?;
    [1, 2].into_iter().try_for_each(|number| scene.browser.press(&place, number))?;
    scene.browser.see("#ended", "Allowed once by you on the web page.")?;
    scene.browser.see("#pending", "2 processes held")?;
    scene.browser.require(
        "!document.querySelector('#pending article:not(.closed)').innerText.includes('three/one')",
    )?;
    scene
        .browser
        .require("![...document.querySelectorAll('#pending p.deny')].some(it => it.innerText)")?;
    ensure!(scene.answers()?.len() == 1, "a double click gave two answers");

    scene.browser.click("2 processes held", "Deny")?;
    scene.browser.see("#ended", "Denied by you on the web page.")?;
    scene.browser.see("#pending", "made-last")?;
    scene.guest.shell("pkill -x touch")?;
    scene.browser.see("#ended", "The command ended before anybody answered.")?;
    scene.browser.click("Waiting for you", "Dismiss 26")?;
    scene.browser.wait("!document.querySelector('#pending article')")
}

fn approvals_can_be_told_apart_and_a_changed_script_is_not_stored(scene: &mut Scene) -> Result<()> {
    let script =
        "mkdir -p a; echo : one > deploy.sh; sh deploy.sh; echo : two > deploy.sh; sh deploy.sh
        (cd a; touch made); PYTHONPATH=/opt touch made; echo : three > deploy.sh; sh deploy.sh";
    scene.agent("deploy", script)?;
    for approved in 1..=4 {
        scene.browser.click("held until", "Always")?;
        scene
            .browser
            .wait(&format!("document.querySelectorAll('#approved li').length === {approved}"))?;
    }
    scene.browser.see("#approved", "in /home/dev/app/a")?;
    scene.browser.see("#approved", "PYTHONPATH=/opt")?;
    scene.browser.require(
        "new Set(document.querySelector('#approved').innerText.match(/version \\w+/g)).size === 4",
    )?;

    scene.browser.aim("deploy.sh", "Always")?;
    scene.until("echo : > deploy.sh")?;
    scene.browser.click("deploy.sh", "Always")?;
    scene.browser.see("#pending", "The script changed, so it did not run.")?;
    ensure!(scene.answers()?.len() == 4, "the changed script was stored");
    Ok(())
}

fn focus_and_position_hold_while_requests_arrive(scene: &mut Scene) -> Result<()> {
    let script = format!(
        "cat ~/notes/plan.md ~/notes/1.md ~/photos/1.jpg; {WAIT_FOR_GO}; for n in {{2..7}} 1; do cat ~/notes/$n.md; sleep 1; done"
    );
    scene.agent("busy", &script)?;
    scene.browser.click("plan.md", "Always")?;
    scene.browser.see("#approved", "plan.md")?;
    // It lies below the requests, which would push it down.
    let place = scene.browser.aim("photos/1.jpg", "Allow")?;
    scene.browser.eval("aimed.focus(); window.card = [...document.querySelectorAll('#pending article')].at(-1); window.said = card.innerText")?;
    scene.until("touch go")?;
    scene.browser.see("#pending", "refused 2 times")?;
    let (x, y) = (&place["x"], &place["y"]);
    scene.browser.require(&format!(
        "document.elementFromPoint({x}, {y}) === aimed && document.activeElement === aimed"
    ))?;
    scene.browser.require("card.isConnected && card.innerText.match(/until (.*?) /)[1] !== said.match(/until (.*?) /)[1]")?;
    scene.browser.require("!document.querySelector('button:disabled, button[aria-disabled=true]')")
}

fn it_never_looks_live_when_it_is_not(scene: &mut Scene) -> Result<()> {
    scene.agent("stale", "touch made")?;
    let is_offline = "document.querySelector('main').inert && /^Not connected.*ssh -L/.test(document.querySelector('#health').innerText)";
    for stalls_tunnel in [true, false] {
        let place = scene.browser.aim("touch made", "Allow once")?;
        let stall = |scene: &Scene, signal, name: &str| match stalls_tunnel {
            true => {
                scene.signal_tunnel(signal);
                Ok(())
            }
            false => scene.guest.shell(&format!("pkill -{name} -x guard-broker")).map(drop),
        };
        stall(scene, libc::SIGSTOP, "STOP")?;
        scene.browser.press(&place, 1)?;
        scene.browser.wait(is_offline)?;
        scene.picture("not-connected")?;
        std::thread::sleep(CLICK_LIFE);
        stall(scene, libc::SIGCONT, "CONT")?;
        scene.browser.see("#health", "Enforcing")?;
        scene.browser.wait("aimed.ariaDisabled !== 'true'")?;
        ensure!(scene.answers()?.is_empty(), "a stale click counted");
    }
    scene.browser.require(
        "/too late|No reply came/.test(document.querySelector('#pending article').innerText)",
    )?;

    scene.guest.shell("agent-guard override stale --for 15m --reason test")?;
    scene.browser.see("#agents", "under override for another 14 minutes")?;
    scene.browser.see("#health", "but not for 1 agent")?;

    let link = scene.link("as_dev")?;
    scene.signal_tunnel(libc::SIGSTOP);
    scene.browser.open(&link)?;
    scene.browser.see("#notice", "Network error")?;
    scene.signal_tunnel(libc::SIGCONT);
    scene.browser.wait("!document.querySelector('main').inert && !document.querySelector('#notice').innerText.includes('Network')")?;
    scene.browser.eval("sessionStorage.clear()")?;
    scene.browser.open(&link)?;
    scene.browser.see("#notice", "used already")?;
    scene.browser.see("#health", "Signed out")
}

fn denials_are_grouped_and_readable_at_any_width(scene: &mut Scene) -> Result<()> {
    let script = r#"TYPE=explore sub quiet cat .env; sub loud cat ~/photos/{1..300}.jpg
        : > ~/"<img src=x onerror=alert(1)>$(printf "\xe2\x80\xae")"; touch "$(seq -f "line %g of an argument" 300)""#;
    scene.agent("many", script)?;
    scene.browser.see("#pending", "scroll to read")?;
    scene.browser.see("#denials", "Show more: 5 of 300 are listed")?;
    scene.browser.see("#denials", "many/quiet explore")?;
    scene.browser.see("#denials", r"<img src=x onerror=alert(1)>\u{202e}")?;
    scene.browser.click("many/loud", "Show more")?;
    scene.browser.see("#denials", "55 of 300")?;
    scene.browser.type_into("#search", "loud read /123.")?;
    scene
        .browser
        .wait("document.querySelectorAll('#denials li').length === 1 && !document.images.length")?;

    scene.browser.set_screen(390, 844, "dark")?;
    scene.sign_in("env")?;
    scene.browser.see("#denials", "many/quiet explore · dev")?;
    scene.browser.see("#pending", "· dev ·")?;
    scene.picture("phone-root")?;
    scene.browser.require("document.documentElement.scrollWidth <= 390 && document.querySelector('#pending article').offsetHeight < 500")
}

fn a_runs_changes_are_shown_with_those_that_run_later(scene: &mut Scene) -> Result<()> {
    let script = r#"sub setup sh -c "echo x >.envrc"; : >"made<img src=x onerror=alert(1)>""#;
    scene.agent("edits", script)?;
    scene.browser.see("#runs", "edits 2 changes, 1 runs later")?;
    scene.browser.eval("document.querySelector('#runs summary').click()")?;
    scene.browser.see("#runs", "added .envrc runs later edits/setup")?;
    scene.browser.see("#runs", "added made<img src=x onerror=alert(1)>")?;
    scene.picture("changes")?;
    scene.guest.check("as_dev env -C /home/dev/app agent-guard undo --yes")?;
    scene.browser.see("#runs", "undo was run")?;
    scene.until("! test -e .envrc")
}

fn what_root_chose_only_root_allows_and_new_denials_go_on_top(scene: &mut Scene) -> Result<()> {
    let is_first =
        |text| format!("document.querySelector('#denials li')?.innerText.includes('{text}')");
    scene.agent("early", &format!("cat ~/photos/7.jpg; {WAIT_FOR_GO}; cat ~/photos/7.jpg"))?;
    scene.browser.wait(&is_first("photos/7.jpg"))?;
    let run = "agent-guard run --user dev --agent roots --policy workspace -- cat ../photos/8.jpg";
    scene.guest.shell(&format!("cd /home/dev/app; ! {run}"))?;
    scene.browser.wait(&is_first("photos/8.jpg"))?;
    scene.browser.require("document.querySelector('#denials li button').hidden")?;
    scene.until("touch go")?;
    scene.browser.wait(&is_first("photos/7.jpg"))?;

    scene.browser.set_screen(390, 844, "dark")?;
    scene.sign_in("env")?;
    scene.browser.click("photos/8.jpg", "Allow")?;
    scene.browser.see("#denials", "Allowed now")?;
    scene.guest.shell(&format!("cd /home/dev/app; {run}"))?;
    scene.browser.eval("scrollTo(0, 0); document.querySelector('#to-approved').click()")?;
    scene
        .browser
        .wait("document.querySelector('#approved li').getBoundingClientRect().top < innerHeight")
}

fn changes_are_shown_however_a_run_ends(scene: &mut Scene) -> Result<()> {
    let later = |name| {
        format!(": >made-before-{name}; until [ -e /run/{name} ]; do sleep 1; done; : >made-{name}")
    };
    let five = r#"for n in {1..5}; do sub s$n sh -c "echo $n >>made-by-five"; done"#;
    scene.agent("outlived", &format!("{five}; ({}) &", later("late")))?;
    // The process that keeps the checkpoint has another name.
    scene.until("test -e made-before-late && ! pgrep -u dev -x agent-guard && touch /run/late")?;
    scene.browser.see("#runs", "outlived 3 changes")?;

    scene.agent("killed", &format!("setsid -w bash -c \"{}\"", later("unwatched")))?;
    scene.until("test -e made-before-unwatched && pkill -KILL -o -u dev -x agent-guard && touch /run/unwatched")?;
    scene.browser.see("#runs", "killed 2 changes")?;

    scene.agent("unheard", &later("unheard"))?;
    scene
        .until("test -e made-before-unheard && systemctl stop agent-guard && touch /run/unheard")?;
    scene.until(
        "test -e made-unheard && ! pgrep -u dev -x agent-guard && systemctl start agent-guard",
    )?;
    scene.guest.check(
        "as_dev env -C /home/dev/app bash -c 'for n in {1..10}; do agent-guard run -- true; done'",
    )?;
    scene.sign_in("env")?;
    scene.browser.see("#runs", "unheard 2 changes")?;
    scene
        .browser
        .eval("document.querySelectorAll('#runs details').forEach(it => it.open = true)")?;
    ["made-late", "made-unwatched", "made-unheard", "outlived/s3, and 2 more", "As dev, to see"]
        .into_iter()
        .try_for_each(|text| scene.browser.see("#runs", text))
}

fn denials_outlive_a_restart_and_of_two_answers_one_wins(scene: &mut Scene) -> Result<()> {
    scene.agent("ended", "sub gone cat .env; : > done")?;
    scene.until("test -e done")?;
    scene.guest.check("use_telegram /run/tap")?;
    scene.browser.see("#health", "Signed out")?;
    scene.sign_in("as_dev")?;
    scene.browser.see("#denials", "ended/gone general")?;

    scene.agent("race", "touch made1; touch made2; touch made3; : > go")?;
    // Telegram's user allows, and the page's denies: one first, then both at once, then the other.
    for round in 1..=3 {
        let target = format!("touch made{round}");
        scene.until(&format!("grep -q '{target}' /run/telegram.log"))?;
        let place = scene.browser.aim(&target, "Deny")?;
        if round < 3 {
            scene
                .guest
                .shell(&format!("echo -n {target} > /run/tap.new; mv /run/tap.new /run/tap"))?;
        }
        if round > 1 {
            scene.browser.press(&place, 1)?;
        }
        scene.browser.see("#ended", &target)?;
        scene.until(&format!(
            "! test -e /run/tap && {{ test -e go || pgrep -f 'touch made{}$'; }}",
            round + 1
        ))?;
        let answers = scene.answers()?;
        let [answer] = &answers[round - 1..] else { anyhow::bail!("{answers:?}") };
        let by_telegram = answer["by"] == "telegram:7";
        ensure!(round == 2 || by_telegram == (round == 1), "{answer}");
        let outcome = if by_telegram {
            "Allowed once by Telegram user 7."
        } else {
            "Denied by you on the web page."
        };
        scene.browser.see("#ended li", outcome)?;
        scene.until(&format!("{} test -e made{round}", if by_telegram { "" } else { "!" }))?;
    }
    scene.until("grep -q 'made3.*denied by uid 1000 on the web page' /run/telegram.log")
}

fn a_held_change_shows_its_diff_and_stays_held_over_a_reboot(scene: &mut Scene) -> Result<()> {
    let script =
        r#"mkdir .zed; echo "<img src=x onerror=alert(1)>" >.zed/a; echo b >.zed/b; sleep 999"#;
    scene.agent("editor", script)?;
    scene.browser.see("#pending", "+<img src=x onerror=alert(1)>")?;
    scene.browser.see("#pending", "app/.zed/b")?;
    scene.picture("review")?;
    scene.browser.click("app/.zed/a", "Accept")?;
    scene.until("grep -q img .zed/a")?;

    // Nothing of the run gets the time to tidy up.
    scene.guest.shell("pkill -STOP -u dev; pkill -KILL -u dev")?;
    scene.browser.open("about:blank")?;
    scene.guest.reboot()?;
    scene.guest.check("a_hold_is_back_before_logins_and_explained_in_one")
}
