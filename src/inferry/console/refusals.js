// Finds the field that a server's message is about, and rewords the message for a reader who sees that field.

import { sentence } from "./format.js";

/** A form sends one row, so these parts of a message say nothing. */
const ROW_NUMBERS = /^(instance|row) 0( \(counting from 0\))?: | at element 0$/g;
const SUBJECT = /^(?:input|option|column|parameter) (['"])(.*?)\1(?:, row 0)?: (.*)$/s;
const TYPE_WORDS = { str: "text", int: "a whole number", float: "a number", bool: "true or false", array: "a list" };
const BOUND_WORDS = { ">=": "of at least", "<=": "of at most", ">": "above", "<": "below" };

/** Return `{ name, text }`. The name is one of `names`, or else `undefined`. */
export function readRefusal(message, names) {
  const whole = message.replace(ROW_NUMBERS, "");
  const [, , subject, rest] = whole.match(SUBJECT) ?? [];
  if (names.includes(subject)) return { name: subject, text: sentence(reword(rest)) };
  // A model's own message may name a field in any way. It is left as its author wrote it.
  const words = ` ${whole.replace(/[^\p{L}\p{N}_]+/gu, " ")} `;
  const named = names.filter((name) => whole.includes(`'${name}'`) || (name.length > 1 && words.includes(` ${name} `)));
  const first = names.find((name) => whole.startsWith(`${name} `));
  return { name: first ?? (named.length === 1 ? named[0] : undefined), text: first ? whole : sentence(whole) };
}

function reword(text) {
  return text
    .replace(/^expected a file's bytes.*/s, "this file is not in a format that the model takes")
    .replace(/`(str|int|float|bool|array)`|(?<=^expected )(str|int|float|bool)\b/g, (_, a, b) => TYPE_WORDS[a ?? b])
    .replace(/(?<=number) (>=|<=|>|<) /, (_, sign) => ` ${BOUND_WORDS[sign]} `)
    .replace(/ - at `\$\.?(.*)`$/, " at $1")
    .replace(/, got b['"].*$/s, "");
}
