// The approval page. Text from agents only ever becomes text nodes.
/* global addEventListener, document, fetch, history, location, sessionStorage, setTimeout */

/**
 * @typedef {{id: string, uid: number, agent: string, workspace: ?string, op: string,
 *   target: string, directory: ?string, notes: string[]}} Summary
 * @typedef {Summary & {subagent: ?string, expires: string, once_only: boolean,
 *   unredacted?: string}} Pending
 * @typedef {Summary & {expires: ?string, once: boolean}} Approved
 * @typedef {{id: string, policy?: ?string, type?: ?string, mode?: string, user?: string,
 *   processes: number, subagents?: Scope[]}} Scope
 * @typedef {{time: string, actor: string, verdict: string, op: string, target: string,
 *   cause: string, count: number}} Denial
 * @typedef {{listing: {pending: Pending[], approved: Approved[], problems: string[]},
 *   status: {enforcing: boolean, agents: Scope[]}, denials: Denial[]}} State
 * @typedef {"allow" | "once" | "deny" | "revoke" | {for: number}} Answer
 */

const POLL_MS = 1000;
// A click that was aimed before the requests moved must not answer another one.
const SETTLE_MS = 700;
const VERBS = new Map([
  ["command", "run"],
  ["connect", "connect to"],
]);

/** The daemon refused a call. */
class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string} selector */
function find(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}

/** @param {string} tag @param {string} className @param {...(Node | string)} children */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/** @param {string} time */
function clock(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  const style = /** @type {const} */ ({ hourCycle: "h23" });
  return today ? date.toLocaleTimeString([], style) : date.toLocaleString([], style);
}

/** @param {string} selector @param {string} className @param {string} text */
function say(selector, className, text) {
  const element = find(selector);
  element.className = className;
  if (element.textContent !== text) element.textContent = text;
}

/** @param {string} path @param {object} [body] @param {?string} [key] */
async function call(path, body, key = sessionStorage.getItem("token")) {
  const response = await fetch(`api/${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${key}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
  });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response.json();
}

/** @param {string} id @param {string} label @param {Answer} answer */
function button(id, label, answer) {
  const element = make("button", answer === "deny" || answer === "revoke" ? "deny" : "", label);
  element.addEventListener("click", async () => {
    try {
      const { applied } = await call("answer", { id, answer });
      say("#notice", "ask", applied ? "" : "Saved, but the kernel doesn't have it yet.");
    } catch (error) {
      say("#notice", "deny", error instanceof Refusal ? error.message : "The answer was not sent.");
    }
    await refresh();
  });
  return /** @type {HTMLButtonElement} */ (element);
}

/** @param {Pending} request */
function pendingCard(request) {
  const { id, op, unredacted } = request;
  const actor = request.subagent ? `${request.agent}/${request.subagent}` : request.agent;
  const place = request.directory ?? request.workspace;
  const deadline = `${op === "command" ? "times out at" : "kept until"} ${clock(request.expires)}`;
  const facts = [...(place ? [`in ${place}`] : []), `uid ${request.uid}`, deadline, id];
  const lasting = [button(id, "For 1 hour", { for: 3600 }), button(id, "Always", "allow")];
  const card = make(
    "article",
    "",
    make("p", "", make("strong", "", actor), ` wants to ${VERBS.get(op) ?? op}`),
    make("code", "", request.target),
    ...request.notes.map((note) => make("p", "ask", note)),
    make("p", "faint", facts.join(" · ")),
  );
  if (unredacted) {
    const summary = make("summary", "", "Show what is redacted");
    card.append(make("details", "", summary, make("code", "", unredacted)));
  }
  const allowing = [button(id, "Allow once", "once"), ...(request.once_only ? [] : lasting)];
  card.append(make("div", "buttons", ...allowing, button(id, "Deny", "deny")));
  return card;
}

/** @param {Approved} approval */
function approvedItem({ id, agent, workspace, op, target, expires, once }) {
  const life = once ? "once" : expires ? `until ${clock(expires)}` : "always";
  const facts = [agent, ...(workspace ? [workspace] : []), life].join(" · ");
  const what = make("code", "", op === "command" ? target : `${op} ${target}`);
  const text = make("div", "", what, make("p", "faint", facts));
  return make("li", "", text, button(id, "Revoke", "revoke"));
}

/** @param {Scope} scope @returns {HTMLElement} */
function scopeItem({ id, user, type, policy, mode, processes, subagents = [] }) {
  const running = `${processes} ${processes === 1 ? "process" : "processes"}`;
  const facts = [user, type, policy, mode === "audit" && "audit mode", running].filter(Boolean);
  const details = make("span", "faint", facts.join(" · "));
  const item = make("li", "", make("strong", "", id), " ", details);
  if (subagents.length) item.append(make("ul", "", ...subagents.map(scopeItem)));
  return item;
}

/** @param {Denial} denial */
function denialRow({ time, actor, verdict, op, target, cause, count }) {
  return make(
    "tr",
    "",
    make("td", "faint", clock(time)),
    make("td", "", actor),
    make("td", verdict, count > 1 ? `${verdict} ×${count}` : verdict),
    make("td", "", make("code", "", `${op} ${target}`)),
    make("td", "faint", cause),
  );
}

/** What each list was last drawn from. @type {Map<string, string>} */
const drawn = new Map();

/**
 * Redraws a list only if `key` changed, so that selections and focus survive.
 * @template T
 * @param {string} selector @param {T[]} items @param {(item: T) => Node} draw @param {unknown} key
 */
function show(selector, items, draw, key = items) {
  const signature = JSON.stringify(key);
  if (drawn.get(selector) === signature) return;
  drawn.set(selector, signature);
  find(selector).replaceChildren(...items.map(draw));
  for (const element of find(selector).querySelectorAll("button")) {
    element.disabled = true;
    setTimeout(() => (element.disabled = false), SETTLE_MS);
  }
}

/** @param {State} state */
function render({ listing, status, denials }) {
  const { pending } = listing;
  document.title = pending.length ? `(${pending.length}) agent-guard` : "agent-guard";
  if (status.enforcing) say("#health", "allow", "Enforcing");
  else say("#health", "deny", "Not enforcing");
  show("#problems", listing.problems, (problem) => make("li", "", problem));
  // By id alone: an agent that retries in a loop would otherwise keep the buttons disabled.
  const ids = pending.map((request) => request.id);
  show("#pending", pending, pendingCard, ids);
  show("#approved", listing.approved, approvedItem);
  show("#agents", status.agents, scopeItem);
  show("#denials", denials, denialRow);
}

async function refresh() {
  try {
    render(await call("state"));
    find("main").hidden = false;
  } catch (error) {
    find("main").hidden = true;
    document.title = "agent-guard";
    const signedOut = error instanceof Refusal && error.status === 401;
    const advice = "Signed out. Run `agent-guard approvals web` for a new link.";
    say("#health", "deny", signedOut ? advice : "The daemon doesn't answer.");
  }
}

/** Trades the link's ticket for a token. */
async function signIn() {
  const ticket = location.hash.slice(1);
  if (!ticket) return;
  history.replaceState(null, "", location.pathname);
  try {
    sessionStorage.setItem("token", (await call("session", {}, ticket)).token);
    say("#notice", "", "");
  } catch {
    say("#notice", "deny", "That link was used already, or has expired.");
  }
}

async function poll() {
  await refresh();
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", signIn);
document.addEventListener("visibilitychange", refresh);
await signIn();
await poll();
