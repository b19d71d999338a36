// Searches the entries of search-index.js, for a few words or a pasted error. Nothing leaves the page.
"use strict";

const MOST_SHOWN = 10, LONGEST_QUERY = 20000, LONGEST_LINE = 240;
const WEIGHTS = { case: 1.6, program: 1.3, result: 1, error: 1, manual: 0.7 };
const COMMON = new Set("a an and are at be by do for from how i in is it my of on or the to what when why with".split(" "));

function wordsOf(text) {
  const words = text.toLowerCase().replace(/out.?of.?memory/g, " oom ").match(/\d+\.\d+|[\p{L}\d]+/gu) ?? [];
  return words.filter((word) => !COMMON.has(word)).map((word) => word.replace(/(?<=\p{L}{3})(ing|ed|es|e|s)$/u, ""));
}

const entries = searchIndex.map((entry) => {
  // The title counts twice.
  const words = wordsOf([entry.title, entry.title, entry.lead, entry.text].join(" ")), counts = new Map();
  for (const word of words) counts.set(word, (counts.get(word) ?? 0) + 1);
  return { ...entry, counts, length: words.length, sign: entry.pattern && new RegExp(entry.pattern, "m") };
});
const usualLength = entries.reduce((sum, entry) => sum + entry.length, 0) / entries.length;
const vocabulary = new Map();
for (const { counts } of entries) for (const word of counts.keys()) vocabulary.set(word, (vocabulary.get(word) ?? 0) + 1);

// Returns each word's rarity. The last word may be half typed, and then stands for the commonest that it begins.
function termsOf(typed) {
  const words = [...typed], last = words.at(-1);
  if (last && !vocabulary.has(last)) {
    const longer = [...vocabulary].filter(([word]) => word.startsWith(last)).sort((a, b) => b[1] - a[1]);
    words.push(...longer.slice(0, 1).map(([word]) => word));
  }
  const known = words.filter((word) => vocabulary.has(word));
  return new Map(known.map((word) => [word, Math.log(1 + entries.length / vocabulary.get(word))]));
}

// BM25, lowered for the share of the query that the entry lacks.
function score(entry, terms) {
  let sum = 0, found = 0, all = 0;
  for (const [word, rarity] of terms) {
    const count = entry.counts.get(word) ?? 0;
    sum += rarity * count / (count + 0.5 + 0.7 * entry.length / usualLength);
    found += count ? rarity : 0;
    all += rarity;
  }
  return all && WEIGHTS[entry.kind] * sum * (found / all) ** 2;
}

// Whether the query holds this error, or is itself several words of it. "CUDA out of memory" is no error in particular.
function isError({ sign, pattern, ignores_spaces }, query, words) {
  if (!sign || words.every((word) => ["cuda", "oom", "memory"].includes(word))) return false;
  const squeezed = query.replace(/\s/g, "");
  return sign.test(ignores_spaces ? squeezed : query)
    || (words.length > 1 && pattern.replaceAll("\\", "").toLowerCase().includes(squeezed.toLowerCase()));
}

function search(query) {
  const words = wordsOf(query), terms = termsOf(words);
  const ranked = entries.map((entry) => [score(entry, terms), entry]).sort((a, b) => b[0] - a[0]);
  const good = ranked.filter(([points]) => points > ranked[0][0] / 5).map(([, entry]) => entry);
  // A case's variants are much alike, so one page gets only a few places.
  const shown = new Set(), pages = new Map();
  const found = [...entries.filter((entry) => isError(entry, query, words)), ...good].filter(({ kind, title, lead, address }) => {
    const page = kind === "error" ? title : address.split("#")[0];
    if (shown.has(title + lead + address) || pages.get(page) > 1) return false;
    pages.set(page, (pages.get(page) ?? 0) + 1);
    return shown.add(title + lead + address);
  });
  return found.slice(0, MOST_SHOWN).map((entry) => ({ ...entry, line: bestLine(entry, terms) }));
}

function bestLine({ text, lead }, terms) {
  const worth = (line) => [...new Set(wordsOf(line))].reduce((sum, word) => sum + (terms.get(word) ?? 0), 0);
  const best = text.split("\n").reduce((best, line) => worth(line) > worth(best) ? line : best, lead).trim();
  return best === lead ? "" : best.length > LONGEST_LINE ? `${best.slice(0, LONGEST_LINE)}…` : best;
}

function element(tag, words, properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...words.split(/`([^`]+)`/).map((piece, at) => at % 2 ? element("code", piece) : piece));
  return made;
}

function item({ kind, title, address, lead, line, is_virtual }) {
  const made = document.createElement("li");
  made.append(element("small", kind), " ", address ? element("a", title, { href: address }) : element("b", title));
  if (is_virtual) made.append(" ", element("span", "virtual", { className: "virtual" }));
  if (lead) made.append(element("p", lead));
  if (line) made.append(element("p", line, { className: "note" }));
  return made;
}

const box = document.getElementById("search");
function update() {
  const query = box.value.slice(-LONGEST_QUERY).trim(), found = query ? search(query) : [];
  document.getElementById("found").replaceChildren(...found.map(item));
  const count = found.length ? `The best ${found.length > 1 ? `${found.length} matches` : "match"}.` : "Nothing matches.";
  const more = /Tried to allocate/.test(query) || !found.length ? " `memcases explain` finds the cause in an error or a log." : "";
  document.getElementById("count").replaceChildren(query && element("span", count + more));
}
box.addEventListener("input", update);
// Going back to this page restores the query.
addEventListener("pageshow", update);
