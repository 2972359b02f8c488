// Formats quantities for display.

const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const number = (value) => threeDigits.format(value);

export const count = (value) => (value >= 999.5 ? `${number(value / 1000)}k` : number(value));

export const seconds = (value) => (value >= 0.9995 ? `${number(value)} s` : `${number(+(value * 1000).toFixed(2))} ms`);

export const plural = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;

export function bytes(value) {
  const power = [999.5, 999.5e3, 999.5e6].filter((step) => value >= step).length;
  return `${number(value / 1000 ** power)} ${["B", "KB", "MB", "GB"][power]}`;
}

/** Format a share from 0 to 1. Rounding never makes it look certain or impossible. */
export function percent(share) {
  if (share === 0 || share === 1) return `${share * 100}%`;
  const texts = [1, 2].map((digits) => (share * 100).toFixed(digits));
  return `${texts.find((text) => +text > 0 && +text < 100) ?? (share > 0.5 ? ">99.99" : "<0.01")}%`;
}

/** Shorten a fraction to about four digits, but never to a whole number, which a score may not be. */
export function score(value) {
  if (Number.isInteger(+value)) return String(value);
  const digits = [4, 6, 8, 12].find((count) => !Number.isInteger(+(+value).toPrecision(count)));
  return digits ? String(+(+value).toPrecision(digits)) : String(value);
}

/** Name the ranges between edges, with enough digits to tell the edges apart. */
export function ranges(edges) {
  const written = (digits) => edges.map((edge) => edge.toLocaleString("en", { maximumSignificantDigits: digits }));
  const texts = [3, 5, 8].map(written).find((each) => new Set(each).size === new Set(edges).size) ?? written(17);
  return texts.slice(1).map((text, index) => (text === texts[index] ? text : `${texts[index]} to ${text}`));
}

/** The server's messages are fragments, which begin in lower case and have no full stop. */
export const sentence = (text) => text && text[0].toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
