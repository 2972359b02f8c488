// Converts files to and from base64, which is how JSON carries them.

const IMAGE_OPENING = /^(\xff\xd8\xff|\x89PNG|GIF8|RIFF.{4}WEBP|II\*\0|MM\0\*)/s;

/** The result has no MIME type, so a browser never renders a model's bytes as a page. Media elements sniff the type. */
export function fromBase64(text) {
  const data = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Blob([data], { type: "application/octet-stream" });
}

export function toBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export const looksLikeImage = (base64) => IMAGE_OPENING.test(atob(base64.slice(0, 16)));

/** Creates object URLs for files. A file stays in memory until its URL is released. */
export class Urls {
  #lent = [];

  lend(file) {
    this.#lent.push(URL.createObjectURL(file));
    return this.#lent.at(-1);
  }

  release() {
    this.#lent.splice(0).forEach((url) => URL.revokeObjectURL(url));
  }
}
