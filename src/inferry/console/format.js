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
