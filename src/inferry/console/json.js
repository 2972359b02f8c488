// Reads and writes JSON with its numbers as written. JavaScript would round an INT64, and would turn 1.0 into 1,
// which changes the datatype of a tensor that declares none.

class Digits {
  constructor(text) {
    this.text = text;
  }

  valueOf() {
    return Number(this.text);
  }

  toString() {
    return this.text;
  }
}

export const isNumber = (value) => typeof value === "number" || value instanceof Digits;

export const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;

/** An older browser gives no `source`, and so gets plain numbers. */
export function parse(text) {
  return JSON.parse(text, (_, value, { source } = {}) =>
    typeof value === "number" && source && source !== String(value) ? new Digits(source) : value,
  );
}

/** Write JSON on one line. `special` may return its own text for a value, and otherwise returns `undefined`. */
export function write(value, special = () => {}) {
  const spelled = special(value);
  if (spelled !== undefined) return spelled;
  if (Array.isArray(value)) return `[${value.map((item) => write(item, special)).join(", ")}]`;
  if (!isObject(value)) return isNumber(value) ? String(value) : JSON.stringify(value);
  return `{${Object.entries(value)
    .map(([key, item]) => `${JSON.stringify(key)}: ${write(item, special)}`)
    .join(", ")}}`;
}

/** Write JSON, with one item per line if it is long. A list is cut to `limit` items, and nested lists to fewer. */
export function pretty(value, limit = Infinity, indent = "") {
  const isList = Array.isArray(value);
  if (!isList && !isObject(value)) return write(value);
  const [open, close, inner] = [...(isList ? "[]" : "{}"), `${indent}  `];
  const innerLimit = value.length > 1 ? Math.max(Math.floor(limit / 2), 3) : limit;
  const items = isList
    ? value.slice(0, limit).map((item) => pretty(item, innerLimit, inner))
    : Object.entries(value).map(([key, item]) => `${JSON.stringify(key)}: ${pretty(item, limit, inner)}`);
  if (isList && value.length > limit) items.push(`… ${value.length - limit} more`);
  const line = open + items.join(", ") + close;
  if (line.length <= 60 || (isList && isNumber(value[0]))) return line;
  return `${open}\n${inner}${items.join(`,\n${inner}`)}\n${indent}${close}`;
}
