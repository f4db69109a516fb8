// The searchable list of cases. viewer.py writes its data. A result's text is only ever set as
// text: the two things parsed as HTML, a chip and a case's artifacts, were escaped by viewer.py.
(() => {
  const PAGE = 20;
  const MOST_CHOICES = 200;
  const LABELS = ["verdict", "check", "backend", "evidence", "cause"];

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function button(label, action) {
    const made = element("button", { type: "button" }, label);
    made.onclick = (event) => { event.preventDefault(); action(made); };
    return made;
  }

  const parsed = (html) => element("template", { innerHTML: html }).content;

  function download(name, text) {
    const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  }

  async function copy(listing, pressed) {
    try {
      await navigator.clipboard.writeText(listing.textContent);
      pressed.textContent = "Copied";
    } catch { // a page served without TLS has no clipboard
      listing.parentElement.open = true;
      getSelection().selectAllChildren(listing);
      pressed.textContent = "Selected: press Ctrl-C";
    }
  }

  function addButtons(root) {
    for (const fold of root.querySelectorAll(".artifact")) {
      const [summary, listing] = fold.children;
      if (!listing || summary.textContent !== "reproducer") continue;
      summary.append(
        button("Download", () => download("reproducer.py", listing.textContent)),
        button("Copy", (pressed) => copy(listing, pressed)),
      );
    }
  }

  function readRows({ rows, texts }) {
    return rows.map(([key, labels, values, metrics]) => {
      const [verdict, check, backend, evidence, cause, detail, artifacts] = labels.map((i) => texts[i]);
      return {
        key, verdict, check, backend, evidence, cause, detail, artifacts,
        values: new Map(values.map(([name, value]) => [texts[name], texts[value]])),
        metrics: new Map(metrics.map(([name, text, unit, value]) =>
          [texts[name], { text: texts[text], unit: texts[unit], value: Number(value) }])),
      };
    });
  }

  const caseText = (row) => [...row.values].map((pair) => pair.join("=")).join(", ");
  const metricsText = (row) => [...row.metrics].map(([name, m]) => `${name} ${m.text}`).join(" · ");
  const words = (text) => text.toLowerCase().split(/[\s,()[\]]+/).filter(Boolean);
  const allText = (row) =>
    (row.text ??= [...LABELS.map((name) => row[name]), caseText(row), row.detail].join(" ").toLowerCase());
  const isNumber = (text) => text.trim() !== "" && !Number.isNaN(Number(text));

  // Each column has a name, and gives a row's value.
  function columnsOf(rows) {
    const names = (part) => new Set(rows.flatMap((row) => [...row[part].keys()]));
    return [
      ...LABELS.map((name) => ({ name, kind: "label", of: (row) => row[name] || undefined })),
      ...[...names("values")].map((name) => ({ name, kind: "case", of: (row) => row.values.get(name) })),
      ...[...names("metrics")].map((name) => ({ name, kind: "metric", of: (row) => row.metrics.get(name)?.value })),
    ];
  }

  // A row must fit every term. Numbers in a row, as in (4, 4, 32), are case values in that order.
  function search(rows, query, columns) {
    const tests = [];
    const rest = query.toLowerCase().replace(/([^\s,()=<>]+)\s*([<>]=?|=)\s*(\([^)]*\)|[^\s,]+)/g, (term, name, sign, wanted) => {
      const named = columns.filter((column) => column.name.toLowerCase() === name);
      if (!named.length) return term;
      const fits = (value) => value !== undefined && (
        (sign.includes("=") && (words(`${value}`).join() === words(wanted).join() || (isNumber(wanted) && +value === +wanted)))
        || (sign[0] === "<" && +value < +wanted) || (sign[0] === ">" && +value > +wanted));
      tests.push((row) => named.some((column) => fits(column.of(row))));
      return " ";
    });
    let numbers = [];
    for (const word of [...words(rest), ""]) {
      if (isNumber(word)) { numbers.push(word); continue; }
      const run = ` ${numbers.join(" ")} `;
      if (numbers.length) tests.push((row) => (row.run ??= ` ${words([...row.values.values()].join()).join(" ")} `).includes(run));
      if (word) tests.push((row) => allText(row).includes(word));
      numbers = [];
    }
    const fitting = rows.filter((row) => tests.every((test) => test(row)));
    return fitting.length ? fitting : rows.filter((row) => allText(row).includes(query.trim().toLowerCase()));
  }

  function compare(a, b) {
    if (typeof a === "string" && !(isNumber(a) && isNumber(b))) return a < b ? -1 : +(a > b);
    const [x, y] = [a, b].map((value) => (Number.isNaN(+value) ? Infinity : +value));
    return x < y ? -1 : +(x > y);
  }

  function csv(rows, columns) {
    const all = [...columns, { name: "detail", of: (row) => row.detail }];
    const taken = new Set(["detail"]);
    const names = all.map(({ name, kind }) => (kind && taken.has(name) ? `${kind}.${name}` : (taken.add(name), name)));
    const field = (value = "") => { // an apostrophe keeps a spreadsheet from running a formula
      const isRisky = /^\s*[=+\-@]/.test(value) && !isNumber(`${value}`);
      return `"${isRisky ? "'" : ""}${`${value}`.replaceAll('"', '""')}"`;
    };
    return [names, ...rows.map((row) => all.map((column) => column.of(row)))]
      .map((line) => `${line.map((value) => field(value)).join()}\r\n`).join("");
  }

  function start(list) {
    const data = JSON.parse(list.querySelector(":scope > script").textContent);
    const [rows, plain] = [readRows(data), list.querySelector(".plain")];
    const columns = columnsOf(rows);
    const plainCases = new Map([...plain.querySelectorAll(".case")].map((fold) => [fold.dataset.key, fold]));
    plainCases.forEach((fold) => fold.removeAttribute("id"));
    const firstPage = data.history ? PAGE : 6;
    let [chosen, shown] = [rows, 0];

    function unfold(fold, row, metric) {
      if (fold.children.length > 1) return;
      const facts = [
        row.cause && `Cause: ${row.cause}`,
        `Evidence: ${row.evidence}, ${data.meanings[row.evidence]} (${row.backend})`,
        row.detail && metricsText(row), // without a detail, they are in the heading
      ];
      fold.append(...facts.filter(Boolean).map((fact) => element("div", { className: "fact" }, fact)));
      const copied = [...(plainCases.get(row.key)?.querySelectorAll(".artifact") ?? [])];
      fold.append(parsed(row.artifacts), ...copied.map((artifact) => artifact.cloneNode(true)));
      addButtons(fold);
      // The page's own script draws the history.
      fold.dispatchEvent(new CustomEvent("case-opened", { bubbles: true, detail: { row, data, metric } }));
      const mark = fold.querySelector(".listing > mark");
      if (mark) mark.parentElement.scrollTop = mark.offsetTop - mark.parentElement.clientHeight / 3;
    }

    function draw(row) {
      const outcome = element("span", { className: "outcome" }, row.detail || metricsText(row));
      const heading = [parsed(data.chips[row.verdict]), " ", element("b", {}, row.check), ` ${caseText(row)} `, element("small", {}, `on ${row.backend}`), outcome];
      const fold = element("details", { className: "case" }, element("summary", {}, ...heading));
      fold.ontoggle = () => unfold(fold, row);
      return fold;
    }

    function showMore(number) {
      body.append(...chosen.slice(shown, shown + number).map(draw));
      shown = body.children.length;
      more.hidden = shown >= chosen.length;
      count.textContent = `${chosen.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} cases`;
    }

    function show(these) {
      [chosen, shown] = [these, 0];
      body.replaceChildren();
      showMore(firstPage);
    }

    function refresh() {
      const active = menus.filter(({ select }) => select.selectedIndex);
      const left = rows.filter((row) => active.every(({ column, select }) => column.of(row) === select.value));
      const found = search(left, query.value, columns);
      const column = columns[order.selectedIndex];
      const sign = direction.selectedIndex ? -1 : 1;
      if (!order.selectedIndex) return show(sign < 0 ? found.reverse() : found); // they come worst first
      const having = found.filter((row) => column.of(row) !== undefined);
      having.sort((a, b) => sign * compare(column.of(a), column.of(b)));
      show(having.concat(found.filter((row) => column.of(row) === undefined)));
    }

    function menu(name, ...options) {
      return element("select", { ariaLabel: name, onchange: refresh }, ...options);
    }

    function reset(text = "") {
      menus.forEach(({ select }) => { select.selectedIndex = 0; });
      query.value = text;
      refresh();
    }

    // Shows one case unfolded, above the others of its cause or check.
    function open(key, metric) {
      const row = rows.find((each) => each.key === key);
      if (!row) return reset(key);
      reset();
      const isAlike = (each) => (row.cause ? each.cause === row.cause : each.check === row.check && each.verdict === row.verdict);
      show([row, ...rows.filter((each) => each !== row && isAlike(each))]);
      const fold = body.firstChild;
      fold.open = true;
      unfold(fold, row, metric);
      fold.scrollIntoView({ block: data.history ? "start" : "nearest" });
    }

    const menus = columns.filter((column) => column.kind !== "metric").flatMap((column) => {
      const tally = new Map();
      for (const value of rows.map(column.of)) if (value !== undefined) tally.set(value, (tally.get(value) ?? 0) + 1);
      if (!tally.size || tally.size > MOST_CHOICES || [...tally.values()].includes(rows.length)) return [];
      const options = [...tally].map(([value, n]) => new Option(`${value} (${n.toLocaleString("en")})`, value));
      return [{ column, select: menu(column.name, new Option("any"), ...options) }];
    });
    const labelled = (kind) => menus.filter(({ column }) => column.kind === kind)
      .map(({ column, select }) => element("label", {}, `${column.name} `, select));
    const tools = (...children) => element("div", { className: "tools" }, ...children);
    const placeholder = "Search: words, case values as (4, 32), or a name as in max_abs>1e-3";
    const query = element("input", { type: "search", ariaLabel: "Search the cases", placeholder, oninput: refresh });
    const order = menu("Sort by", ...columns.map((column) => new Option(column.name)));
    const direction = menu("Direction", new Option("ascending"), new Option("descending"));
    const [count, body] = [element("span", { role: "status" }), element("div", { className: "rows" })];
    const more = button("Show more", () => showMore(Math.max(PAGE, shown)));
    const filters = element("details", {}, element("summary", {}, "Filter and sort"),
      tools(...labelled("label")), tools(...labelled("case")), tools(element("label", {}, "sort by ", order), direction));
    const live = element("div", { className: "live" },
      tools(query, count, button("Show all", () => reset()), button("CSV", () => download("cases.csv", csv(chosen, columns)))),
      filters, body, more);
    live.dataset.lmSuppressShortcuts = ""; // or typing would run JupyterLab's commands
    list.prepend(live);
    show(rows);
    list.addEventListener("open-case", ({ detail }) => open(detail.key, detail.metric));
  }

  for (const root of document.querySelectorAll(".explore-results:not([data-started])")) {
    root.dataset.started = "";
    const list = root.querySelector(".case-list:has(> script)");
    if (list) start(list);
    else addButtons(root);
    root.addEventListener("click", ({ target }) => {
      const key = target.closest("[data-case]")?.dataset.case;
      if (key && list) list.dispatchEvent(new CustomEvent("open-case", { detail: { key } }));
      else if (key) root.querySelector(`[data-key="${key}"]`).open = true;
    });
  }
})();
