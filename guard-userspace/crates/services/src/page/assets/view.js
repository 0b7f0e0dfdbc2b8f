// Draws lists so that what hasn't changed keeps its nodes, its focus and its place on the screen.
// Text from agents only ever becomes text nodes.

/** A click on a button that moved or appeared this recently was aimed at something else. */
const SETTLE_MS = 500;

/** @param {string} selector */
export function find(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}

/** @param {string} tag @param {string} className @param {...(Node | string)} children */
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/** @param {HTMLElement} element @param {string} text @param {string} [className] */
export function say(element, text, className = element.className) {
  if (element.className !== className) element.className = className;
  if (element.textContent !== text) element.textContent = text;
}

/** As `say`, with what stands between backticks as code.
 * @param {HTMLElement} element @param {string} text @param {string} [className] */
export function explain(element, text, className = element.className) {
  element.className = className;
  if (element.dataset.text === text) return;
  element.dataset.text = text;
  const parts = text.split(/`([^`]+)`/);
  element.replaceChildren(...parts.map((it, at) => (at % 2 ? make("code", "", it) : it)));
}

/** @param {...(string | false | null | undefined)} parts */
export function facts(...parts) {
  return parts.filter(Boolean).join(" · ");
}

/** @param {number} count @param {string} one @param {string} [many] */
export function counted(count, one, many = `${one}s`) {
  return `${count.toLocaleString()} ${count === 1 ? one : many}`;
}

/** @param {string} time */
export function clock(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  const style = /** @type {const} */ ({ hourCycle: "h23" });
  return today ? date.toLocaleTimeString([], style) : date.toLocaleString([], style);
}

/**
 * A list of items, each with a key. `create` makes an item's element, and the function that brings
 * it up to date.
 * @template T
 * @param {HTMLElement} parent
 * @param {(item: T) => string} keyOf
 * @param {(item: T) => [HTMLElement, (item: T) => void]} create
 * @param {(element: HTMLElement) => boolean} [stays] Whether one stays although its item has gone.
 * @param {() => boolean} [maySort] Whether those that are shown may trade places now.
 * @returns {(items: T[]) => void}
 */
export function list(parent, keyOf, create, stays, maySort) {
  /** @type {Map<string, [HTMLElement, (item: T) => void]>} */
  const known = new Map();
  return (items) => {
    const keys = new Set(items.map(keyOf));
    for (const [key, [element]] of known) {
      if (keys.has(key) || stays?.(element)) continue;
      element.remove();
      known.delete(key);
    }
    // A new item goes before its successor.
    const sorts = maySort?.();
    /** @type {?HTMLElement} */
    let next = null;
    for (const item of [...items].reverse()) {
      let entry = known.get(keyOf(item));
      if (!entry) {
        known.set(keyOf(item), (entry = create(item)));
        parent.insertBefore(entry[0], next);
      } else if (sorts && entry[0].nextSibling !== next) parent.insertBefore(entry[0], next);
      entry[1](item);
      next = entry[0];
    }
  };
}

/** When each button last moved on the screen by no act of the person's. @type {WeakMap<Element, number>} */
const moved = new WeakMap();

/** Runs `change`, and scrolls so that what is under the pointer, or in focus, stays where it is.
 * @param {() => void} change */
export function steadily(change) {
  const buttons = () => [...document.querySelectorAll("main button")];
  const top = (/** @type {Element} */ element) => element.getBoundingClientRect().top;
  const isInView = (/** @type {Element} */ it) => top(it) >= 0 && top(it) < innerHeight;
  const anchors = [
    ...[...document.querySelectorAll("main :is(button, .row, article):hover")].reverse(),
    ...[...document.querySelectorAll("main :focus")].filter(isInView),
    ...(scrollY > 0
      ? [...document.querySelectorAll("main :is(.row, article)")].filter(isInView)
      : []),
  ];
  const before = new Map([...anchors, ...buttons()].map((element) => [element, top(element)]));
  change();
  const anchor = anchors.find((element) => element.checkVisibility());
  if (anchor) {
    const wanted = scrollY + top(anchor) - (before.get(anchor) ?? 0);
    // The page may end too soon to scroll that far.
    document.documentElement.style.minHeight = wanted > 0 ? `${wanted + innerHeight}px` : "";
    scrollTo(scrollX, wanted);
  }
  for (const element of buttons()) {
    if (!(Math.abs(top(element) - (before.get(element) ?? NaN)) < 2))
      moved.set(element, performance.now());
  }
}

/**
 * A button that acts once at a time. What `act` returns or throws is said in `status`.
 * @param {string} label @param {string} className @param {HTMLElement} status
 * @param {() => Promise<string>} act
 */
export function button(label, className, status, act) {
  const element = make("button", className, label);
  element.addEventListener("click", async ({ detail }) => {
    const siblings = element.parentElement?.querySelectorAll("button") ?? [];
    if (detail > 1 || element.ariaDisabled === "true") return;
    if (detail === 1 && performance.now() - (moved.get(element) ?? 0) < SETTLE_MS) {
      return steadily(() =>
        explain(status, "That button had only just come there. Click again.", "ask"),
      );
    }
    for (const sibling of siblings) sibling.ariaDisabled = "true";
    try {
      const text = await act();
      steadily(() => explain(status, text, "ask"));
    } catch (error) {
      steadily(() =>
        explain(status, error instanceof Error ? error.message : String(error), "deny"),
      );
    }
    for (const sibling of siblings) sibling.ariaDisabled = "false";
  });
  return element;
}
