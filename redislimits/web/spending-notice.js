// <spending-notice src="/spending" for="composer">: tells a user about their limits, and disables
// the controls named in `for` while a new reply would be refused.
(() => {
  const WORDING = {
    warning: "{percent}% of your {limit} used",
    messageLeft: "1 message left",
    messagesLeft: "{count} messages left",
    reached: "{limit} reached",
    reachedUntil: "{limit} reached, resets {when}",
    owing: "{limit} reached, send a message to check again",
    reserve: "Not enough left for a new reply",
    concurrency: "Wait for your other replies to finish",
    blocked: "Replies are paused for you",
    day: "daily limit",
    week: "weekly limit",
    month: "monthly limit",
    none: "limit",
    days: "{count}-day limit",
    hours: "{count}-hour limit",
    minutes: "{count}-minute limit",
    seconds: "{count}-second limit",
    at: "at {time}",
  };

  const SECOND = 1000;
  const MINUTE = 60 * SECOND;
  const DAY = 24 * 60 * MINUTE;
  const FEW_MESSAGES = 3;
  // An operator can lift a limit at any time. This also keeps delays far below setTimeout's 24.8 days.
  const LONGEST_PAUSE = MINUTE;
  const PATIENCE = 10 * SECOND;

  // Only a request opens the first-use window that pays off a debt, so the user must be able to send one.
  const isOwing = (view) => view.period === "first_use" && !view.resetsAt && view.reason !== "blocked";

  // A reservation or a concurrency slot refuses one request; the next may well fit.
  const fromRefusal = (error) => ({
    ...error,
    state: ["exhausted", "blocked"].includes(error.reason) ? "exhausted" : "warning",
  });

  function lengthOf(hours) {
    const seconds = Math.round(hours * 3600);
    if (seconds > 86400 && seconds % 86400 === 0) return ["days", seconds / 86400];
    if (seconds % 3600 === 0 && seconds) return ["hours", seconds / 3600];
    return seconds % 60 === 0 && seconds ? ["minutes", seconds / 60] : ["seconds", seconds || 1];
  }

  class SpendingNotice extends HTMLElement {
    static observedAttributes = ["src", "for", "lang"];

    #wording = {};
    #view = null;
    #skew = 0; // the server's clock less the browser's
    #latest = 0; // an answer to any earlier request is out of date
    #retries = 0;
    #timer;
    #live = false;
    #disabled = new Set();
    #focused = null;
    #onVisible = () => document.hidden || this.refresh();

    connectedCallback() {
      if (Object.hasOwn(this, "wording")) {
        const early = this.wording; // set before this script ran, so it hides the setter
        delete this.wording;
        this.wording = early;
      }
      if (!this.hasAttribute("role")) this.setAttribute("role", "status");
      document.addEventListener("visibilitychange", this.#onVisible);
      this.#live = true;
      this.refresh();
    }

    disconnectedCallback() {
      document.removeEventListener("visibilitychange", this.#onVisible);
      this.#live = false;
      this.#latest++;
      clearTimeout(this.#timer);
      this.#lock(false);
    }

    attributeChangedCallback(name) {
      if (this.#live && name === "src") this.refresh();
      else this.#render();
    }

    get wording() {
      return { ...WORDING, ...this.#wording };
    }

    set wording(replacements) {
      const unknown = Object.keys(replacements ?? {}).filter((key) => !Object.hasOwn(WORDING, key));
      if (unknown.length) {
        throw new TypeError(`no wording is called ${unknown}; there are: ${Object.keys(WORDING).join(", ")}`);
      }
      this.#wording = { ...replacements };
      this.#render();
    }

    /** Ask the server again. Never rejects: a failure is logged and retried. */
    async refresh() {
      const request = ++this.#latest;
      clearTimeout(this.#timer);
      try {
        const response = await fetch(this.getAttribute("src") ?? "/spending", {
          cache: "no-store",
          signal: AbortSignal.timeout(PATIENCE),
        });
        if (!response.ok) throw new Error(`${response.url} answered ${response.status}`);
        const body = await response.json();
        if (request !== this.#latest) return;
        const serverTime = Date.parse(response.headers.get("Date"));
        if (serverTime) this.#skew = serverTime - Date.now();
        this.show(body);
      } catch (error) {
        if (request !== this.#latest) return;
        console.warn("<spending-notice> could not read the spending:", error);
        // The server enforces the limit anyway, so a reset that cannot be confirmed is believed.
        if (this.#untilReset() <= 0) this.#view = null;
        this.#render();
        this.#schedule(true);
      }
    }

    /** Show the body of a 429, or a `Spending.public()` that the page already has. */
    show(body) {
      const view = body?.error?.reason ? fromRefusal(body.error) : body;
      if (!view?.state) throw new TypeError("show() takes the body of a 429, or Spending.public()");
      this.#latest++;
      this.#view = view;
      this.#render();
      this.#schedule(false);
      this.dispatchEvent(new CustomEvent("spending-change", { detail: view, bubbles: true }));
    }

    #now() {
      return Date.now() + this.#skew;
    }

    #untilReset() {
      return this.#view?.resetsAt ? Date.parse(this.#view.resetsAt) - this.#now() : Infinity;
    }

    #schedule(failed) {
      clearTimeout(this.#timer);
      let pause = this.#untilReset();
      // A reset that is overdue means that the clocks disagree: keep asking, ever more slowly.
      if (failed || pause <= 0) pause = Math.min(SECOND * 2 ** this.#retries++, pause > 0 ? pause : Infinity);
      else this.#retries = 0;
      if (this.#live && (failed || this.textContent)) {
        this.#timer = setTimeout(() => this.refresh(), Math.min(pause, LONGEST_PAUSE));
      }
    }

    #render() {
      if (!this.#live) return;
      const view = this.#view ?? { state: "ok" };
      this.#lock(view.state === "exhausted" && !isOwing(view));
      const text = this.#sentence(view).replace(/^./u, (first) => first.toLocaleUpperCase(this.#locale()));
      if (text !== this.textContent) this.textContent = text; // a screen reader announces every change
      this.setAttribute("state", view.state === "ok" && text ? "warning" : view.state);
    }

    /** Controls that the page disabled itself are left alone. */
    #lock(locked) {
      const ids = locked ? (this.getAttribute("for") ?? "").split(/\s+/) : [];
      const controls = ids.map((id) => this.getRootNode().getElementById(id)).filter(Boolean);
      for (const control of this.#disabled) {
        if (controls.includes(control)) continue;
        control.disabled = false;
        this.#disabled.delete(control);
      }
      for (const control of controls.filter((each) => !each.disabled)) {
        if (control.contains(document.activeElement)) this.#focused = document.activeElement;
        control.disabled = true;
        this.#disabled.add(control);
      }
      if (!locked) {
        if (document.activeElement === document.body) this.#focused?.focus({ preventScroll: true });
        this.#focused = null;
      }
    }

    #sentence(view) {
      if (["blocked", "reserve", "concurrency"].includes(view.reason)) return this.#say(view.reason);
      if (view.state === "exhausted") {
        const limit = this.#limit(view);
        if (view.resetsAt) return this.#say("reachedUntil", { limit, when: this.#when(view) });
        return this.#say(isOwing(view) ? "owing" : "reached", { limit });
      }
      const count = Math.min(...(view.windows ?? []).map((each) => each.remaining || Infinity));
      if (count <= FEW_MESSAGES) return this.#say(count === 1 ? "messageLeft" : "messagesLeft", { count });
      if (view.state !== "warning") return "";
      const percent = Math.floor(view.share * 100 + 1e-9); // 0.58 * 100 is 57.999…
      return this.#say("warning", { percent, limit: this.#limit(view) });
    }

    #limit({ period, hours }) {
      const [key, count] = hours && ["first_use", "rolling"].includes(period) ? lengthOf(hours) : [period];
      return this.#say(key, { count });
    }

    #when({ period, resetsAt, timeZone }) {
      const format = (instant, options) =>
        new Intl.DateTimeFormat(this.#locale(), { timeZone, ...options }).format(instant);
      const reset = Math.ceil(Date.parse(resetsAt) / MINUTE) * MINUTE; // never promise it too early
      const year = this.#untilReset() > 300 * DAY ? "numeric" : undefined;
      const date = { day: "numeric", month: "long", year };
      if (["day", "week", "month"].includes(period)) return format(reset, date);

      const time = { hour: "2-digit", minute: "2-digit" };
      if (format(reset, time) !== format(reset, { ...time, timeZone: undefined })) time.timeZoneName = "short";
      const today = format(reset, {}) === format(this.#now(), {});
      return today ? this.#say("at", { time: format(reset, time) }) : format(reset, { ...date, ...time });
    }

    // The page's language is not inherited: dates must match the wording, which is English until replaced.
    #locale() {
      return this.lang || "en-GB";
    }

    #say(key, values = {}) {
      const wording = this.wording[key] ?? "";
      if (typeof wording === "function") return String(wording(values, this.#view) ?? "");
      return wording.replace(/\{(\w+)\}/g, (whole, name) => values[name] ?? whole);
    }
  }

  if (!customElements.get("spending-notice")) customElements.define("spending-notice", SpendingNotice);
})();
