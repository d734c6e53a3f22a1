// The Markdown that models write, as elements. HTML in it stays text, and an image is only a link.

import { element } from "./element.js";

const MAX_DEPTH = 16;
const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// A span has a longest length, so that a text full of openers is not searched to its end for each.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#<>!.+-])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^\]]{1,999})\]\((?<address>https?:\/\/(?:[^\s()]|\([^\s()]*\)){1,999})\)/,
    /(?<mark>\*{1,3}|~~)(?<marked>[^\s*](?:.{0,999}?[^\s*])?)\k<mark>(?!\*)/,
    /(?<![\p{L}\p{N}_])(?<low>_{1,3})(?<lowered>[^\s_](?:.{0,999}?[^\s_])?)\k<low>(?![\p{L}\p{N}_])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gsu",
);

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", lines.join("\n"))];
  const made = [];
  let at = 0;
  const takeWhile = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));

  const code = ([, indent, fence]) => {
    at++;
    const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
    const body = takeWhile((line) => !closes(line)).map((line) => outdent(line, indent.length));
    at++;
    return element("pre", element("code", body.join("\n")));
  };
  const list = ([, indent, number]) => {
    const made = element(number ? "ol" : "ul");
    if (number) made.start = Number(number);
    const isInside = (line) => !line.trim() || line.search(/\S/) > indent.length + 1;
    for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !number; ) {
      const first = lines[at++].slice(item[0].length);
      const rest = takeWhile(isInside).map((line) => outdent(line, item[0].length));
      made.append(element("li", blocks([first, ...rest], depth + 1)));
    }
    return made;
  };

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) {
      at++;
    } else if ((found = FENCE.exec(line))) {
      made.push(code(found));
    } else if ((found = HEADING.exec(line))) {
      made.push(element(`h${Math.min(found[1].length + 2, 6)}`, spans(found[2])));
      at++;
    } else if (RULE.test(line)) {
      made.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
      made.push(element("blockquote", blocks(quoted, depth + 1)));
    } else if ((found = ITEM.exec(line))) {
      made.push(list(found));
    } else if (startsTable()) {
      const [head, , ...body] = takeWhile((line) => line.includes("|"));
      made.push(element("table", row("th", head), body.map((line) => row("td", line))));
    } else {
      const paragraph = takeWhile((line) => line.trim() && !startsBlock(line) && !startsTable());
      made.push(element("p", spans(paragraph.join("\n"))));
    }
  }
  return made;
}

function outdent(line, width) {
  return line.slice(Math.min(width, line.search(/[^ ]|$/)));
}

function row(tag, line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", cells.map((cell) => element(tag, spans(cell.trim()))));
}

function spans(text) {
  const made = [];
  let done = 0;
  for (const found of text.matchAll(SPAN)) {
    made.push(text.slice(done, found.index), span(found.groups));
    done = found.index + found[0].length;
  }
  return [...made, text.slice(done)];
}

function span({ escaped, code, label, address, mark, marked, low, lowered }) {
  if (escaped) return escaped;
  if (code) return element("code", code);
  if (label) {
    const link = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
    return Object.assign(element("a", spans(label)), link);
  }
  const inner = spans(marked ?? lowered);
  if (mark === "~~") return element("del", inner);
  const strength = (mark ?? low).length;
  return element(strength === 1 ? "em" : "strong", strength === 3 ? element("em", inner) : inner);
}
